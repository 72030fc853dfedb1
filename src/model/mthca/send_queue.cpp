// Reading send queue entries.
#include "model/mthca/formats.hpp"
#include "model/mthca/model.hpp"
#include "transport/burst.hpp"

namespace softhca::model::mthca {
namespace {

using transport::SendRequest;

// Each of these takes its segments off the front of `rest`, which is whole units.

template <class Segment>
bool take(ByteView& rest, Segment& segment) {
  if (rest.size() < sizeof segment) return false;
  segment = load<Segment>(rest.data());
  rest = rest.subspan(sizeof segment);
  return true;
}

/// Nothing unless inline data comes next, and fits.
std::optional<ByteView> take_inline(ByteView& rest) {
  if (rest.empty()) return std::nullopt;
  const std::uint32_t length = load<Be32>(rest.data()).get() ^ DataSegment::inlined;
  if (length > rest.size() - inline_header) return std::nullopt;
  const ByteView bytes = rest.subspan(inline_header, length);
  rest = rest.subspan(in_whole_units(inline_header + length));
  return bytes;
}

[[gnu::noinline]] bool take_datagram(ByteView& rest, SendRequest& request) {
  DatagramSegment segment;
  if (!take(rest, segment)) return false;
  const std::uint32_t level_class_flow = segment.level_class_flow.get();
  Address address{.port = segment.port,
                  .lid = Lid{segment.lid.get()},
                  .service_level = static_cast<std::uint8_t>(level_class_flow >> 28),
                  .source_path_bits = static_cast<std::uint8_t>(segment.grh_and_path_bits & 0x7f)};
  if ((segment.grh_and_path_bits & DatagramSegment::has_grh) != 0) {
    address.global = {.destination = segment.gid,
                      .flow_label = level_class_flow & 0xfffff,
                      .source_gid_index = static_cast<std::uint8_t>(segment.gid_index %
                                                                    DatagramSegment::gids_per_port),
                      .hop_limit = segment.hop_limit,
                      .traffic_class = static_cast<std::uint8_t>(level_class_flow >> 20)};
  }
  std::construct_at(&request.target.datagram,
                    transport::DatagramTarget{address, Qpn{segment.qp.get() & raw(multicast_qpn)},
                                              Qkey{segment.qkey.get()}});
  return true;
}

/// A special QP's entry starts with the packet's headers, inline.
[[gnu::noinline]] bool take_headers(ByteView& rest, SendRequest& request) {
  const std::optional<ByteView> headers = take_inline(rest);
  std::construct_at(&request.target.datagram, transport::DatagramTarget{.in_headers = true});
  request.headers.size = 0;
  return headers && request.headers.append(*headers);
}

bool take_remote(ByteView& rest, SendRequest& request) {
  RemoteSegment remote;
  if (!take(rest, remote)) return false;
  request.remote_address = RemoteAddress{remote.address.get()};
  request.rkey = Rkey{remote.rkey.get()};
  if (!transport::is_atomic(request.opcode)) return true;
  AtomicSegment atomic;
  if (!take(rest, atomic)) return false;
  request.atomic = {request.opcode == Opcode::compare_and_swap, atomic.compare.get(),
                    atomic.swap_or_add.get()};
  return true;
}

/// A gather list, or one piece of inline data.
bool read_data(ByteView rest, SendRequest& request) {
  if (const std::optional<ByteView> bytes = take_inline(rest)) {
    request.inlined = true;
    request.segments.add(
        {address_of(bytes->data()), static_cast<std::uint32_t>(bytes->size()), Lkey{}});
    return rest.empty() && !transport::traits(request.opcode).fetches;
  }
  for (DataSegment segment; take(rest, segment);) {
    const std::uint32_t length = segment.length.get();
    if ((length & DataSegment::inlined) != 0) return false;
    if (length == 0) continue;
    request.segments.add({segment.address.get(), length, Lkey{segment.lkey.get()}});
  }
  return true;
}

bool read_segments(ByteView rest, QpType type, SendRequest& request) {
  if (request.opcode == Opcode::no_op) return true;
  bool addressed = true;
  if (is_datagram(type)) {
    addressed = is_special(type) ? take_headers(rest, request) : take_datagram(rest, request);
  } else if (!transport::traits(request.opcode).sends) {
    // The provider writes no segments for an opcode that the type lacks; the transport refuses it.
    if (type == QpType::uc && !transport::traits(request.opcode).on_uc) return true;
    addressed = take_remote(rest, request);
  }
  return addressed && read_data(rest, request);
}

/// After it has refused a request, the provider writes the next one's link into that entry itself.
std::optional<Link> misplaced_link(const RingView& ring, std::uint32_t index) {
  const Link link = link_in(ring.entry(index)).load(std::memory_order_acquire);
  if (link.offset() != offset_of(ring, index)) return std::nullopt;
  return link;
}

Link link_to(const RingView& ring, std::uint32_t index) {
  const std::optional<Link> own = misplaced_link(ring, index);
  return own ? *own : link_in(ring.entry(index - 1)).load(std::memory_order_relaxed);
}

}  // namespace

[[gnu::flatten]] bool Model::fetch_send(const RingView& ring, std::uint32_t index, QpType type,
                                        SendRequest& request) const {
  if (((read_record(ring.record) - index - 1) & posted_mask) >= ring.count) return false;

  const Link link = link_to(ring, index);
  const std::optional<Opcode> opcode =
      opcodes_by_code[link.offset_and_opcode.get() & Link::opcode_mask];
  const std::uint32_t size = (link.fence_and_size.get() & Link::size_mask) * unit;
  const std::byte* entry = ring.entry(index);
  const auto header = load<Header>(entry);

  request.opcode = opcode.value_or(Opcode::no_op);
  request.signaled = (header.flags.get() & Header::signaled) != 0;
  request.solicited = (header.flags.get() & Header::solicited) != 0;
  request.fenced = (link.fence_and_size.get() & Link::fence) != 0;
  request.inlined = false;
  request.span = 1;
  request.id = offset_of(ring, index);
  request.immediate = header.immediate.get();
  request.srq = {};
  request.segments.clear();
  request.malformed = !opcode || size == 0 || size > 1U << ring.log_stride ||
                      !read_segments({entry + sizeof header, entry + size}, type, request);
  return true;
}

Model::Fetched Model::fetch_plain(const RingView& ring, std::uint32_t index,
                                  transport::PlainRequest& plain,
                                  transport::InlineRoom& /*room*/) const {
  const std::uint32_t behind = (read_record(ring.record) - index - 1) & posted_mask;
  if (behind >= ring.count) return Fetched::nothing;
  const Link link = link_to(ring, index);
  const std::uint32_t code = link.offset_and_opcode.get() & Link::opcode_mask;
  const bool writes = code == codes_by_opcode[raw(Opcode::write)];
  const std::uint32_t size = (link.fence_and_size.get() & Link::size_mask) * unit;
  const std::uint32_t head = sizeof(Header) + (writes ? sizeof(RemoteSegment) : 0);
  if ((!writes && code != codes_by_opcode[raw(Opcode::send)]) || size <= head ||
      size > 1U << ring.log_stride) {
    return Fetched::other;
  }
  const std::byte* entry = ring.entry(index);
  const auto segment = load<DataSegment>(entry + head);
  const std::uint32_t length = segment.length.get() & ~DataSegment::inlined;
  plain.inlined = length != segment.length.get();
  if (size - head != (plain.inlined ? in_whole_units(inline_header + length) : unit)) {
    return Fetched::other;
  }
  plain.data = {plain.inlined ? address_of(entry + head + inline_header) : segment.address.get(),
                length, Lkey{segment.lkey.get()}};
  const auto remote = load<RemoteSegment>(entry + sizeof(Header));
  const std::uint32_t flags = load<Header>(entry).flags.get();
  plain.opcode = writes ? Opcode::write : Opcode::send;
  plain.remote_address = RemoteAddress{remote.address.get()};
  plain.rkey = Rkey{remote.rkey.get()};
  plain.signaled = (flags & Header::signaled) != 0;
  plain.solicited = (flags & Header::solicited) != 0;
  plain.span = 1;
  plain.id = offset_of(ring, index);
  plain.immediate = 0;
  return behind == 0 ? Fetched::last_plain : Fetched::plain;
}

/// A reader that finds the entry's own link gone must find the other one in place.
void Model::mend_link(const RingView& ring) const {
  const std::uint32_t last = read_record(ring.record) - 1;
  const std::optional<Link> link = misplaced_link(ring, last);
  if (!link || ring.count == 1) return;
  link_in(ring.entry(last - 1)).store(*link);
  Link expected = *link;
  link_in(ring.entry(last)).compare_exchange_strong(expected, {offset_of(ring, last + 1), 0});
}

}  // namespace softhca::model::mthca
