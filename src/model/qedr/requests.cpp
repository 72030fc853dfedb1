// Reading send requests and receives from their chains.
#include <algorithm>

#include "base/big_endian.hpp"
#include "model/qedr/formats.hpp"
#include "model/qedr/model.hpp"
#include "transport/burst.hpp"

namespace softhca::model::qedr {
namespace {

using transport::SendRequest;

/// The request that was read last. Its size is kept, since its elements may have been reused.
struct Bookmark {
  std::uint32_t position;
  std::uint16_t index;
  /// 0: not read yet.
  std::uint16_t size;
};

Bookmark bookmark_in(const RingView& chain) {
  auto mark = std::bit_cast<Bookmark>(*chain.notes);
  if (mark.position >= chain.count) [[unlikely]] {
    mark = {};
  }
  return mark;
}

/// In one store, since this process may die at any moment.
void keep(const RingView& chain, std::uint32_t index, std::uint32_t position, std::uint32_t size) {
  const Bookmark mark{position, static_cast<std::uint16_t>(index), static_cast<std::uint8_t>(size)};
  std::atomic_ref(*chain.notes)
      .store(std::bit_cast<std::uint64_t>(mark), std::memory_order_relaxed);
}

/// Every request between the bookmark and the one sought is outstanding, and so still in the chain.
[[gnu::noinline]] std::uint32_t walk_from(const RingView& chain, Bookmark mark, int distance) {
  const auto head_at = [&](std::uint32_t at) { return load<SendHead>(element_at(chain, at)); };
  std::uint32_t position = mark.position;
  if (distance > 0 && mark.size != 0) {
    position = step(chain, position, mark.size);
    --distance;
  }
  for (; distance > 0; --distance) position = step(chain, position, head_at(position).size);
  for (; distance < 0; ++distance) {
    position = step(chain, position, chain.count - head_at(position).previous_size);
  }
  return position;
}

std::uint32_t find_send(const RingView& chain, std::uint32_t index) {
  const Bookmark mark = bookmark_in(chain);
  const int distance = static_cast<std::int16_t>(index - mark.index);
  if (distance == 1 && mark.size != 0) [[likely]] {
    return step(chain, mark.position, mark.size);
  }
  return walk_from(chain, mark, distance);
}

void read_datagram(Walker& walker, SendRequest& request) {
  const auto to = walker.read<DatagramElement>();
  const Address address{.port = 1,
                        .service_level = to.service_level,
                        .global = GlobalRoute{walker.read<Gid>(), to.flow_label, to.gid_index,
                                              to.hop_limit, to.traffic_class}};
  std::construct_at(&request.target.datagram,
                    transport::DatagramTarget{address, Qpn{to.qp}, Qkey{to.qkey}});
}

/// Returns how many elements that took.
std::uint32_t read_operands(Walker& walker, SendRequest& request) {
  const auto remote = walker.read<RemoteElement>();
  request.remote_address = RemoteAddress{remote.address};
  request.rkey = Rkey{remote.key};
  if (!transport::is_atomic(request.opcode)) return 1;
  const auto operands = walker.read<AtomicElement>();
  request.atomic = {request.opcode == Opcode::compare_and_swap, operands.compare,
                    operands.swap_or_add};
  return 2;
}

/// The chain holds each eight bytes of it in reverse. `copy` has room for `max_inline_bytes`.
bool copy_inline_data(Walker& walker, std::uint32_t elements, std::uint32_t length,
                      std::byte* copy) {
  if (length > max_inline_bytes || elements != (length + element_size - 1) / element_size) {
    return false;
  }
  for (std::size_t i = 0; i < elements; ++i) {
    const auto words = walker.read<std::array<Be64, 2>>();
    store(copy + i * element_size, words[0].get());
    store(copy + i * element_size + sizeof(Be64), words[1].get());
  }
  return true;
}

bool read_inline_data(Walker& walker, std::uint32_t elements, std::uint32_t length,
                      SendRequest& request) {
  static_assert(sizeof request.target.inline_copy >= max_inline_bytes);
  std::byte* copy = reinterpret_cast<std::byte*>(&request.target);
  if (!copy_inline_data(walker, elements, length, copy)) return false;
  request.inlined = true;
  request.segments.add({address_of(copy), length, Lkey{}});
  return true;
}

memory::Segment segment_of(const GatherElement& entry) {
  return {std::uint64_t{entry.address_high} << 32 | entry.address_low, entry.length,
          Lkey{entry.key}};
}

bool read_body(Walker& walker, const SendHead& head, QpType type, SendRequest& request) {
  if (request.opcode == Opcode::local_invalidate) {
    request.immediate = head.xrc_srq;
    return head.size == 1;
  }
  std::uint32_t fixed = 3;
  if (type == QpType::gsi) {
    read_datagram(walker, request);
  } else {
    fixed = 1 + read_operands(walker, request);
  }
  if (head.size < fixed) return false;
  const std::uint32_t elements = head.size - fixed;
  if ((head.flags & SendHead::inlined) != 0) {
    return type != QpType::gsi && !transport::traits(request.opcode).fetches &&
           read_inline_data(walker, elements, head.length, request);
  }
  if (elements > max_segments) return false;
  for (std::uint32_t i = 0; i < elements; ++i) {
    const auto entry = walker.read<GatherElement>();
    if (entry.length != 0) request.segments.add(segment_of(entry));
  }
  return true;
}

void add(transport::ReceiveRequest& request, const ScatterElement& entry) {
  if (entry.length != 0) request.segments.add({entry.address, entry.length, Lkey{entry.key}});
}

/// A shared chain is reused as soon as any QP completes a receive, so a QP keeps the one it took.
struct TakenReceive {
  SharedHead head;
  std::array<ScatterElement, max_segments> entries;
};
static_assert(sizeof(TakenReceive) <= adapter::receive_note_words * sizeof(std::uint64_t));

}  // namespace

bool Model::fetch_send(const RingView& ring, std::uint32_t index, QpType type,
                       SendRequest& request) const {
  const std::uint32_t posted = rung_beyond(ring, index);
  if (posted == 0 || posted > max_requests) return false;
  const std::uint32_t position = find_send(ring, index);
  Walker walker(ring, position);
  const auto head = walker.read<SendHead>();
  keep(ring, index, position, head.size);

  const bool known = raw(head.type) < request_opcodes.size();
  request.opcode = known ? request_opcodes[raw(head.type)] : Opcode::no_op;
  request.signaled = (head.flags & SendHead::signaled) != 0;
  request.solicited = (head.flags & SendHead::solicited) != 0;
  request.fenced = (head.flags & SendHead::fence) != 0;
  request.inlined = false;
  request.span = 1;
  request.id = 0;
  request.immediate = head.immediate_or_key;
  request.srq = Srqn{head.xrc_srq};
  request.segments.clear();
  request.malformed = !known || !read_body(walker, head, type, request);
  return true;
}

Model::Fetched Model::fetch_plain(const RingView& ring, std::uint32_t index,
                                  transport::PlainRequest& plain,
                                  transport::InlineRoom& room) const {
  static_assert(sizeof room >= max_inline_bytes);
  const std::uint32_t posted = rung_beyond(ring, index);
  if (posted == 0 || posted > max_requests) return Fetched::nothing;
  const std::uint32_t position = find_send(ring, index);
  constexpr std::uint32_t fixed = 2;
  // One that goes round the chain's end takes the long way.
  if (position + fixed >= ring.count) return Fetched::other;
  const std::byte* entry = ring.entries + std::size_t{position} * element_size;
  const auto head = load<SendHead>(entry);
  keep(ring, index, position, head.size);
  if (head.type != RequestType::write && head.type != RequestType::send) return Fetched::other;
  plain.inlined = (head.flags & SendHead::inlined) != 0;
  if (plain.inlined) {
    Walker walker(ring, position + fixed);
    if (!copy_inline_data(walker, head.size - fixed, head.length, room.data()))
      return Fetched::other;
    plain.data = {address_of(room.data()), head.length};
  } else {
    if (head.size != fixed + 1) return Fetched::other;
    plain.data = segment_of(load<GatherElement>(entry + std::size_t{fixed} * element_size));
  }
  const auto remote = load<RemoteElement>(entry + element_size);
  plain.opcode = head.type == RequestType::write ? Opcode::write : Opcode::send;
  plain.remote_address = RemoteAddress{remote.address};
  plain.rkey = Rkey{remote.key};
  plain.signaled = (head.flags & SendHead::signaled) != 0;
  plain.solicited = (head.flags & SendHead::solicited) != 0;
  plain.span = 1;
  plain.id = 0;
  plain.immediate = 0;
  return posted == 1 ? Fetched::last_plain : Fetched::plain;
}

std::uint32_t Model::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  // The consumer of a QP's own queue says how many in a doorbell, that of a shared one in memory.
  const std::uint32_t posted =
      ring.detail != shared_chain
          ? rung_beyond(ring, consumed)
          : acquire<std::uint32_t>(ring.record + offsetof(SharedProducers, requests)) - consumed;
  return std::min(posted, ring.count);
}

void Model::fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                          transport::ReceiveRequest& request) const {
  request.segments.clear();
  if (shared) {
    const auto taken = load<TakenReceive>(reinterpret_cast<const std::byte*>(ring.notes));
    request.id = taken.head.id;
    for (std::uint32_t i = 0; i < std::min<std::uint32_t>(taken.head.segments, max_segments); ++i) {
      add(request, taken.entries[i]);
    }
    return;
  }
  // A QP asks for the same receive again, or for the next.
  const Bookmark mark = bookmark_in(ring);
  const std::uint32_t start =
      step(ring, mark.position, mark.index == static_cast<std::uint16_t>(position) ? 0 : mark.size);
  Walker walker(ring, start);
  auto first = walker.read<ScatterElement>();
  const std::uint32_t count = std::clamp(
      (first.key & ScatterElement::count_mask) >> ScatterElement::count_shift, 1U, max_segments);
  keep(ring, position, start, count);
  first.key &= ~ScatterElement::count_mask;
  request.id = 0;
  add(request, first);
  for (std::uint32_t i = 1; i < count; ++i) add(request, walker.read<ScatterElement>());
}

std::uint32_t Model::next_shared_slot(const RingView& ring, std::uint32_t slot) const {
  Walker walker(ring, slot < ring.count ? slot : 0);
  TakenReceive taken{walker.read<SharedHead>()};
  for (std::uint32_t i = 0; i < std::min<std::uint32_t>(taken.head.segments, max_segments); ++i) {
    taken.entries[i] = walker.read<ScatterElement>();
  }
  store(reinterpret_cast<std::byte*>(ring.notes), taken);
  return walker.position();
}

}  // namespace softhca::model::qedr
