// Reading send queue entries.
#include "model/mlx4/formats.hpp"
#include "model/mlx4/model.hpp"
#include "transport/burst.hpp"

namespace softhca::model::mlx4 {
namespace {

using transport::SendRequest;

/// Walks one entry, and never past its end.
class Reader {
 public:
  Reader(const std::byte* at, const std::byte* end) : at_(at), end_(end) {}

  [[nodiscard]] const std::byte* position() const { return at_; }
  [[nodiscard]] std::size_t left() const { return end_ - at_; }

  bool skip(std::size_t size) {
    if (size > left()) return false;
    at_ += size;
    return true;
  }

  template <class Segment>
  bool read(Segment& segment) {
    if (sizeof segment > left()) return false;
    segment = load<Segment>(at_);
    at_ += sizeof segment;
    return true;
  }

 private:
  const std::byte* at_;
  const std::byte* end_;
};

[[gnu::noinline]] bool read_datagram(Reader& reader, SendRequest& request) {
  DatagramSegment segment;
  if (!reader.read(segment)) return false;
  const std::uint32_t level_class_flow = segment.level_class_flow.get();
  Address address{.port = static_cast<PortNumber>(segment.port_and_domain.get() >> 24 & 0x1f),
                  .lid = Lid{segment.lid.get()},
                  .service_level = static_cast<std::uint8_t>(level_class_flow >> 28),
                  .source_path_bits = static_cast<std::uint8_t>(segment.grh_and_path_bits & 0x7f)};
  if ((segment.grh_and_path_bits & DatagramSegment::has_grh) != 0) {
    address.global = {.destination = segment.gid,
                      .flow_label = level_class_flow & 0xfffff,
                      .source_gid_index = segment.gid_index,
                      .hop_limit = segment.hop_limit,
                      .traffic_class = static_cast<std::uint8_t>(level_class_flow >> 20)};
  }
  std::construct_at(&request.target.datagram,
                    transport::DatagramTarget{address, Qpn{segment.qp.get() & raw(multicast_qpn)},
                                              Qkey{segment.qkey.get()}});
  return true;
}

bool read_remote(Reader& reader, SendRequest& request) {
  RemoteSegment segment;
  if (!reader.read(segment)) return false;
  request.remote_address = RemoteAddress{segment.address.get()};
  request.rkey = Rkey{segment.rkey.get()};
  return true;
}

bool read_atomic(Reader& reader, SendRequest& request) {
  AtomicSegment segment;
  if (!read_remote(reader, request) || !reader.read(segment)) return false;
  request.atomic = {request.opcode == Opcode::compare_and_swap, segment.compare.get(),
                    segment.swap_or_add.get()};
  return true;
}

[[gnu::noinline]] bool read_bind(Reader& reader, SendRequest& request) {
  BindSegment segment;
  if (!reader.read(segment)) return false;
  const auto flag = [](Be32 word, std::uint32_t bit, Access access) {
    return (word.get() & bit) != 0 ? access : Access::none;
  };
  request.bind = {
      .type =
          (segment.flags.get() & BindSegment::type_two) != 0 ? WindowType::two : WindowType::one,
      .window = Rkey{segment.rkey.get()},
      .region = Lkey{segment.lkey.get()},
      .access = flag(segment.access, BindSegment::remote_read, Access::remote_read) |
                flag(segment.access, BindSegment::remote_write, Access::remote_write) |
                flag(segment.access, BindSegment::remote_atomic, Access::remote_atomic) |
                flag(segment.flags, BindSegment::zero_based, Access::zero_based),
      .address = segment.address.get(),
      .length = segment.length.get()};
  return true;
}

bool read_invalidate(Reader& reader, SendRequest& request) {
  InvalidateSegment segment;
  if (!reader.read(segment)) return false;
  request.immediate = segment.key.get();
  return true;
}

[[gnu::noinline]] bool read_large_send(Reader& reader, SendRequest& request) {
  LargeSendSegment segment;
  if (!reader.read(segment)) return false;
  request.large_send_header = reader.position();
  request.large_send_header_size = segment.header_size.get();
  request.large_send_size = segment.segment_size.get();
  return reader.skip(in_whole_units(sizeof segment + segment.header_size.get()) - sizeof segment);
}

/// Each piece is its length and its bytes; the next starts at the next unit.
bool read_inline_data(Reader& reader, SendRequest& request) {
  request.inlined = true;
  for (Be32 word; reader.read(word);) {
    const std::uint32_t length = word.get() & ~DataSegment::inlined;
    const std::uint64_t address = address_of(reader.position());
    if ((word.get() & DataSegment::inlined) == 0 || address % cache_line + length > cache_line ||
        !reader.skip(in_whole_units(sizeof word + length) - sizeof word)) {
      return false;
    }
    request.segments.add({address, length, Lkey{}});
  }
  return true;
}

bool read_data(Reader& reader, SendRequest& request) {
  const bool scatters = transport::traits(request.opcode).fetches;
  for (DataSegment segment; reader.left() != 0;) {
    Reader from_here = reader;
    if (!reader.read(segment)) return false;
    const std::uint32_t length = segment.length.get();
    if ((length & DataSegment::inlined) == 0) {
      request.segments.add({segment.address.get(), length, Lkey{segment.lkey.get()}});
      continue;
    }
    // The provider writes an empty gather entry as empty inline data, which cannot be a target.
    if (scatters) return false;
    if (length != DataSegment::inlined) {
      return request.segments.count == 0 && read_inline_data(from_here, request);
    }
  }
  return true;
}

/// A special QP's entry has its headers inline, then its data, then room for the ICRC.
[[gnu::noinline]] bool read_special(Reader reader, SendRequest& request) {
  if (reader.left() < unit) return false;
  const std::byte* icrc = reader.position() + reader.left() - unit;
  if (load<Be32>(icrc).get() != (DataSegment::inlined | wire::icrc_size)) return false;
  reader = {reader.position(), icrc};
  std::construct_at(&request.target.datagram, transport::DatagramTarget{.in_headers = true});
  request.headers.size = 0;
  for (Be32 word; reader.left() != 0;) {
    Reader piece = reader;
    if (!piece.read(word) || (word.get() & DataSegment::inlined) == 0) break;
    const std::uint32_t length = word.get() & ~DataSegment::inlined;
    if (address_of(piece.position()) % cache_line + length > cache_line ||
        !reader.skip(in_whole_units(sizeof word + length)) ||
        !request.headers.append({piece.position(), length})) {
      return false;
    }
  }
  return read_data(reader, request);
}

bool read_segments(Reader reader, QpType type, SendRequest& request) {
  if (request.opcode == Opcode::no_op) return true;
  if (is_datagram(type)) {
    if (is_special(type)) return read_special(reader, request);
    return read_datagram(reader, request) &&
           (request.opcode != Opcode::large_send || read_large_send(reader, request)) &&
           read_data(reader, request);
  }
  // The transport refuses the opcodes that have no segments for this type.
  if (type == QpType::raw_packet) return read_data(reader, request);
  switch (request.opcode) {
    case Opcode::write:
    case Opcode::write_with_immediate:
    case Opcode::read: return read_remote(reader, request) && read_data(reader, request);
    case Opcode::compare_and_swap:
    case Opcode::fetch_and_add: return read_atomic(reader, request) && read_data(reader, request);
    case Opcode::bind_window: return read_bind(reader, request);
    case Opcode::local_invalidate: return read_invalidate(reader, request);
    case Opcode::large_send: return true;
    default: return read_data(reader, request);
  }
}

/// Out of line, so that finding the queue empty costs no set-up.
[[gnu::flatten, gnu::noinline]] void read_entry(const RingView& ring, std::uint32_t index,
                                                std::uint32_t owner_and_opcode, QpType type,
                                                SendRequest& request) {
  const std::byte* entry = ring.entry(index);
  const auto control = load<ControlSegment>(entry);
  const std::optional<Opcode> opcode =
      opcodes_by_code[owner_and_opcode & ControlSegment::opcode_mask];
  const std::uint32_t flags = control.flags.get();
  // The provider grants all of the widest entry, whose size then runs over into the fence bit.
  const bool widest =
      ring.log_stride == max_log_send_stride && control.fence_and_size == ControlSegment::fence;
  const std::uint32_t size = widest ? 1U << max_log_send_stride
                                    : (control.fence_and_size & ControlSegment::size_mask) * unit;
  const std::uint32_t span = ((size - 1) >> ring.log_stride) + 1;
  const bool fits = size != 0 && (index & (ring.count - 1)) + span <= ring.count;

  request.opcode = opcode.value_or(Opcode::no_op);
  request.signaled = (flags & ControlSegment::signaled) != 0;
  // On a raw packet QP the bit means that the frame takes no ICRC.
  request.solicited = (flags & ControlSegment::solicited) != 0 && type != QpType::raw_packet;
  request.fenced = (control.fence_and_size & ControlSegment::fence) != 0;
  request.inlined = false;
  request.span = fits ? span : 1;
  request.id = 0;
  request.immediate = control.immediate.get();
  request.srq = Srqn{flags >> 8};
  request.segments.clear();
  request.malformed =
      !opcode || !fits || !read_segments({entry + sizeof control, entry + size}, type, request);
}

std::uint32_t first_word_of(const std::byte* entry) {
  return to_big_endian(
      __atomic_load_n(reinterpret_cast<const std::uint32_t*>(entry), __ATOMIC_ACQUIRE));
}

bool is_posted(const RingView& ring, std::uint32_t index, std::uint32_t owner_and_opcode) {
  // The top bit of a negated power of two is set.
  return ((owner_and_opcode ^ -(index & ring.count)) & ControlSegment::owner) == 0;
}

/// False unless the entry lies in one cache line.
template <Opcode opcode>
bool read_short_entry(const std::byte* entry, transport::PlainRequest& plain) {
  constexpr std::uint32_t head =
      sizeof(ControlSegment) + (opcode == Opcode::send ? 0 : sizeof(RemoteSegment));
  const std::uint32_t units = load<std::uint8_t>(entry + offsetof(ControlSegment, fence_and_size)) &
                              ControlSegment::size_mask;
  const std::uint32_t word = load<Be32>(entry + head).get();
  plain.inlined = (word & DataSegment::inlined) != 0;
  if (plain.inlined) {
    const std::uint32_t length = word & ~DataSegment::inlined;
    if (units > cache_line / unit || units * unit != head + in_whole_units(sizeof word + length)) {
      return false;
    }
    plain.data = {address_of(entry + head + sizeof word), length};
  } else {
    if (units != head / unit + 1) return false;
    plain.data = {load<Be64>(entry + head + offsetof(DataSegment, address)).get(), word,
                  Lkey{load<Be32>(entry + head + offsetof(DataSegment, lkey)).get()}};
  }
  const std::uint32_t flags = load<Be32>(entry + offsetof(ControlSegment, flags)).get();
  plain.signaled = (flags & ControlSegment::signaled) != 0;
  if constexpr (opcode != Opcode::send) {
    const auto remote = load<RemoteSegment>(entry + sizeof(ControlSegment));
    plain.remote_address = RemoteAddress{remote.address.get()};
    plain.rkey = Rkey{remote.rkey.get()};
  } else {
    plain.solicited = (flags & ControlSegment::solicited) != 0;
    plain.immediate = 0;
  }
  plain.opcode = opcode;
  plain.span = 1;
  plain.id = 0;
  return true;
}

}  // namespace

bool Model::fetch_send(const RingView& ring, std::uint32_t index, QpType type,
                       SendRequest& request) const {
  const std::uint32_t owner_and_opcode = first_word_of(ring.entry(index));
  if (!is_posted(ring, index, owner_and_opcode)) return false;
  read_entry(ring, index, owner_and_opcode, type, request);
  return true;
}

Model::Fetched Model::fetch_plain(const RingView& ring, std::uint32_t index,
                                  transport::PlainRequest& plain,
                                  transport::InlineRoom& /*room*/) const {
  const std::byte* entry = ring.entry(index);
  const std::byte* next = ring.entry(index + 1);
  const std::uint32_t owner_and_opcode = first_word_of(entry);
  if (!is_posted(ring, index, owner_and_opcode)) return Fetched::nothing;
  const bool more = is_posted(ring, index + 1, first_word_of(next));
  const Fetched found = more ? Fetched::plain : Fetched::last_plain;
  const std::uint32_t code = owner_and_opcode & ControlSegment::opcode_mask;
  if (code == send_opcodes[raw(Opcode::write)]) {
    if (read_short_entry<Opcode::write>(entry, plain)) return found;
  } else if (code == send_opcodes[raw(Opcode::send)]) {
    if (read_short_entry<Opcode::send>(entry, plain)) return found;
  } else if (code == send_opcodes[raw(Opcode::read)]) {
    if (read_short_entry<Opcode::read>(entry, plain)) return found;
  }
  return Fetched::other;
}

}  // namespace softhca::model::mlx4
