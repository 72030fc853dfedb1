// Reading send and receive WQEs.

#include "model/connectx/receives.hpp"
#include "model/mthca/device.hpp"
#include "model/mthca/formats.hpp"
#include "transport/burst.hpp"

namespace softhca::model::mthca {
namespace {

using transport::SendWqe;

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

bool take_datagram(ByteView& rest, SendWqe& wqe) {
  DatagramSegment segment;
  if (!take(rest, segment)) return false;
  segment.gid_index %= gids_per_port;
  set_target(wqe, segment);
  return true;
}

/// A special QP's entry starts with the packet's headers, inline.
bool take_headers(ByteView& rest, SendWqe& wqe) {
  const std::optional<ByteView> headers = take_inline(rest);
  std::construct_at(&wqe.target.datagram, transport::DatagramTarget{.in_headers = true});
  wqe.headers.size = 0;
  return headers && wqe.headers.append(*headers);
}

bool take_remote(ByteView& rest, SendWqe& wqe) {
  RemoteSegment remote;
  if (!take(rest, remote)) return false;
  wqe.remote_address = RemoteAddress{remote.address.get()};
  wqe.rkey = Rkey{remote.rkey.get()};
  if (!transport::is_atomic(wqe.opcode)) return true;
  AtomicSegment atomic;
  if (!take(rest, atomic)) return false;
  wqe.atomic = {wqe.opcode == Opcode::compare_and_swap, atomic.compare.get(),
                atomic.swap_or_add.get()};
  return true;
}

/// A gather list, or one piece of inline data.
bool read_data(ByteView rest, SendWqe& wqe) {
  if (const std::optional<ByteView> bytes = take_inline(rest)) {
    wqe.inlined = true;
    wqe.sges.add({address_of(bytes->data()), static_cast<std::uint32_t>(bytes->size()), Lkey{}});
    return rest.empty() && !transport::traits(wqe.opcode).fetches;
  }
  for (DataSegment segment; take(rest, segment);) {
    const std::uint32_t length = segment.length.get();
    if ((length & DataSegment::inlined) != 0) return false;
    if (length == 0) continue;
    wqe.sges.add({segment.address.get(), length, Lkey{segment.lkey.get()}});
  }
  return true;
}

bool read_segments(ByteView rest, QpType type, SendWqe& wqe) {
  if (wqe.opcode == Opcode::no_op) return true;
  bool addressed = true;
  if (is_datagram(type)) {
    addressed = is_special(type) ? take_headers(rest, wqe) : take_datagram(rest, wqe);
  } else if (!transport::traits(wqe.opcode).sends) {
    // The provider writes no segments for an opcode that the type lacks; the transport refuses it.
    if (type == QpType::uc && !transport::traits(wqe.opcode).on_uc) return true;
    addressed = take_remote(rest, wqe);
  }
  return addressed && read_data(rest, wqe);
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

std::optional<Opcode> Codec::posted_opcode(const RingView& ring, std::uint32_t index) const {
  if (((read_word(ring.record) - index - 1) & posted_mask) >= ring.count) return std::nullopt;
  return opcodes_by_code[link_to(ring, index).offset_and_opcode.get() & Link::opcode_mask].value_or(
      adapter::unknown_opcode);
}

[[gnu::flatten]] void Codec::read_send(const RingView& ring, std::uint32_t index, Opcode opcode,
                                       QpType type, transport::SendWqe& wqe) const {
  const Link link = link_to(ring, index);
  const std::uint32_t size = (link.fence_and_size.get() & Link::size_mask) * unit;
  const std::byte* entry = ring.entry(index);
  const auto header = load<Header>(entry);

  wqe.opcode = opcode;
  wqe.signaled = (header.flags.get() & Header::signaled) != 0;
  wqe.solicited = (header.flags.get() & Header::solicited) != 0;
  wqe.fenced = (link.fence_and_size.get() & Link::fence) != 0;
  wqe.inlined = false;
  wqe.span = 1;
  wqe.id = offset_of(ring, index);
  wqe.immediate = header.immediate.get();
  wqe.srq = {};
  wqe.sges.clear();
  wqe.malformed = size == 0 || size > 1U << ring.log_stride ||
                  !read_segments({entry + sizeof header, entry + size}, type, wqe);
}

/// A reader that finds the entry's own link gone must find the other one in place.
void Device::mend_link(const RingView& ring) const {
  const std::uint32_t last = read_word(ring.record) - 1;
  const std::optional<Link> link = misplaced_link(ring, last);
  if (!link || ring.count == 1) return;
  link_in(ring.entry(last - 1)).store(*link);
  Link expected = *link;
  link_in(ring.entry(last)).compare_exchange_strong(expected, {offset_of(ring, last + 1), 0});
}

std::uint32_t Codec::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  return count_receives(ring, consumed);
}

void Codec::fetch_receive(const RingView& ring, std::uint32_t position, bool /*shared*/,
                          transport::ReceiveWqe& wqe) const {
  const std::byte* entry = ring.entry(position);
  const std::byte* end = entry + (1U << ring.log_stride);
  wqe.id = offset_of(ring, position);
  wqe.sges.clear();
  for (const std::byte* at = entry + sizeof(Header); at < end; at += unit) {
    const auto segment = load<DataSegment>(at);
    if (segment.lkey.get() == invalid_lkey) break;
    if (segment.length.get() == 0) continue;
    wqe.sges.add({segment.address.get(), segment.length.get(), Lkey{segment.lkey.get()}});
  }
}

std::uint32_t Codec::next_shared_slot(const RingView& ring, std::uint32_t slot) const {
  return slot_at(ring, load<Link>(ring.entry(slot)).offset());
}

}  // namespace softhca::model::mthca
