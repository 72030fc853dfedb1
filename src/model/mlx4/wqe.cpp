// Reading send and receive WQEs.
#include "model/connectx/receives.hpp"
#include "model/mlx4/codec.hpp"
#include "model/mlx4/formats.hpp"
#include "transport/burst.hpp"

namespace softhca::model::mlx4 {
namespace {

using transport::SendWqe;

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

bool read_datagram(Reader& reader, SendWqe& wqe) {
  DatagramSegment segment;
  if (!reader.read(segment)) return false;
  segment.port &= 0x1f;
  set_target(wqe, segment);
  return true;
}

bool read_remote(Reader& reader, SendWqe& wqe) {
  RemoteSegment segment;
  if (!reader.read(segment)) return false;
  wqe.remote_address = RemoteAddress{segment.address.get()};
  wqe.rkey = Rkey{segment.rkey.get()};
  return true;
}

bool read_atomic(Reader& reader, SendWqe& wqe) {
  AtomicSegment segment;
  if (!read_remote(reader, wqe) || !reader.read(segment)) return false;
  wqe.atomic = {wqe.opcode == Opcode::compare_and_swap, segment.compare.get(),
                segment.swap_or_add.get()};
  return true;
}

bool read_bind(Reader& reader, SendWqe& wqe) {
  BindSegment segment;
  if (!reader.read(segment)) return false;
  const auto flag = [](Be32 word, std::uint32_t bit, Access access) {
    return (word.get() & bit) != 0 ? access : Access::none;
  };
  wqe.bind = {.type = (segment.flags.get() & BindSegment::type_two) != 0 ? WindowType::two
                                                                         : WindowType::one,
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

bool read_invalidate(Reader& reader, SendWqe& wqe) {
  InvalidateSegment segment;
  if (!reader.read(segment)) return false;
  wqe.immediate = segment.key.get();
  return true;
}

bool read_large_send(Reader& reader, SendWqe& wqe) {
  LargeSendSegment segment;
  if (!reader.read(segment)) return false;
  wqe.large_send_header = reader.position();
  wqe.large_send_header_size = segment.header_size.get();
  wqe.large_send_size = segment.segment_size.get();
  return reader.skip(in_whole_units(sizeof segment + segment.header_size.get()) - sizeof segment);
}

/// Each piece is its length and its bytes; the next starts at the next unit.
bool read_inline_data(Reader& reader, SendWqe& wqe) {
  wqe.inlined = true;
  for (Be32 word; reader.read(word);) {
    const std::uint32_t length = word.get() & ~DataSegment::inlined;
    const std::uint64_t address = address_of(reader.position());
    if ((word.get() & DataSegment::inlined) == 0 || address % cache_line + length > cache_line ||
        !reader.skip(in_whole_units(sizeof word + length) - sizeof word)) {
      return false;
    }
    wqe.sges.add({address, length, Lkey{}});
  }
  return true;
}

bool read_data(Reader& reader, SendWqe& wqe) {
  // The commonest list, without the loop.
  if (DataSegment only; reader.left() == unit && Reader(reader).read(only) &&
                        (only.length.get() & DataSegment::inlined) == 0) [[likely]] {
    wqe.sges.add({only.address.get(), only.length.get(), Lkey{only.lkey.get()}});
    return true;
  }
  const bool scatters = transport::traits(wqe.opcode).fetches;
  for (DataSegment segment; reader.left() != 0;) {
    Reader from_here = reader;
    if (!reader.read(segment)) return false;
    const std::uint32_t length = segment.length.get();
    if ((length & DataSegment::inlined) == 0) {
      wqe.sges.add({segment.address.get(), length, Lkey{segment.lkey.get()}});
      continue;
    }
    // The provider writes an empty gather entry as empty inline data.
    if (length != DataSegment::inlined) {
      return !scatters && wqe.sges.count == 0 && read_inline_data(from_here, wqe);
    }
  }
  return true;
}

/// A special QP's entry has its headers inline, then its data, then room for the ICRC.
bool read_special(Reader reader, SendWqe& wqe) {
  if (reader.left() < unit) return false;
  const std::byte* icrc = reader.position() + reader.left() - unit;
  if (load<Be32>(icrc).get() != (DataSegment::inlined | wire::icrc_size)) return false;
  reader = {reader.position(), icrc};
  std::construct_at(&wqe.target.datagram, transport::DatagramTarget{.in_headers = true});
  wqe.headers.size = 0;
  for (Be32 word; reader.left() != 0;) {
    Reader piece = reader;
    if (!piece.read(word) || (word.get() & DataSegment::inlined) == 0) break;
    const std::uint32_t length = word.get() & ~DataSegment::inlined;
    if (address_of(piece.position()) % cache_line + length > cache_line ||
        !reader.skip(in_whole_units(sizeof word + length)) ||
        !wqe.headers.append({piece.position(), length})) {
      return false;
    }
  }
  return read_data(reader, wqe);
}

bool read_segments(Reader reader, QpType type, SendWqe& wqe) {
  if (wqe.opcode == Opcode::no_op) return true;
  if (is_datagram(type)) {
    if (is_special(type)) return read_special(reader, wqe);
    return read_datagram(reader, wqe) &&
           (wqe.opcode != Opcode::large_send || read_large_send(reader, wqe)) &&
           read_data(reader, wqe);
  }
  // The transport refuses the opcodes that have no segments for this type.
  if (type == QpType::raw_packet) return read_data(reader, wqe);
  switch (wqe.opcode) {
    case Opcode::write:
    case Opcode::write_with_immediate:
    case Opcode::read: return read_remote(reader, wqe) && read_data(reader, wqe);
    case Opcode::compare_and_swap:
    case Opcode::fetch_and_add: return read_atomic(reader, wqe) && read_data(reader, wqe);
    case Opcode::bind_window: return read_bind(reader, wqe);
    case Opcode::local_invalidate: return read_invalidate(reader, wqe);
    case Opcode::large_send: return true;
    default: return read_data(reader, wqe);
  }
}

}  // namespace

std::optional<Opcode> Codec::posted_opcode(const RingView& ring, std::uint32_t index) const {
  const std::uint32_t owner_and_opcode = read_word(ring.entry(index));
  // The top bit of a negated power of two is set.
  if (((owner_and_opcode ^ -(index & ring.count)) & ControlSegment::owner) != 0)
    return std::nullopt;
  return opcodes_by_code[owner_and_opcode & ControlSegment::opcode_mask].value_or(
      adapter::unknown_opcode);
}

[[gnu::flatten]] void Codec::read_send(const RingView& ring, std::uint32_t index, Opcode opcode,
                                       QpType type, transport::SendWqe& wqe) const {
  const std::byte* entry = ring.entry(index);
  const auto control = load<ControlSegment>(entry);
  const std::uint32_t flags = control.flags.get();
  // The provider grants all of the widest entry, whose size then runs over into the fence bit.
  const bool widest =
      ring.log_stride == max_log_send_stride && control.fence_and_size == ControlSegment::fence;
  const std::uint32_t size = widest ? 1U << max_log_send_stride
                                    : (control.fence_and_size & ControlSegment::size_mask) * unit;
  const std::uint32_t more = (size - 1) >> ring.log_stride;
  const bool fits = more == 0 || (size != 0 && (index & (ring.count - 1)) + more < ring.count);

  wqe.opcode = opcode;
  wqe.signaled = (flags & ControlSegment::signaled) != 0;
  // On a raw packet QP the bit means that the frame takes no ICRC.
  wqe.solicited = (flags & ControlSegment::solicited) != 0 && type != QpType::raw_packet;
  wqe.fenced = (control.fence_and_size & ControlSegment::fence) != 0;
  if (type == QpType::ud || type == QpType::raw_packet) {
    wqe.checksums = {(flags & ControlSegment::ip_checksum) != 0,
                     (flags & ControlSegment::transport_checksum) != 0};
  }
  wqe.inlined = false;
  wqe.span = fits ? 1 + more : 1;
  wqe.id = 0;
  wqe.immediate = control.immediate.get();
  wqe.srq = Srqn{flags >> 8};
  wqe.sges.clear();
  wqe.malformed = !fits || !read_segments({entry + sizeof control, entry + size}, type, wqe);
}

std::uint32_t Codec::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  return count_receives(ring, consumed);
}

void Codec::fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                          transport::ReceiveWqe& wqe) const {
  read_receive(ring, position, shared, shared ? sizeof(SrqLink) : 0, wqe);
}

std::uint32_t Codec::next_shared_slot(const RingView& ring, std::uint32_t slot) const {
  return linked_slot(ring, slot);
}

}  // namespace softhca::model::mlx4
