// Reading send and receive WQEs from their chains.
#include <algorithm>

#include "base/big_endian.hpp"
#include "model/qedr/codec.hpp"
#include "model/qedr/formats.hpp"
#include "transport/burst.hpp"

namespace softhca::model::qedr {
namespace {

using transport::SendWqe;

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

void read_datagram(Walker& walker, SendWqe& wqe) {
  const auto to = walker.read<DatagramElement>();
  const Address address{.port = 1,
                        .service_level = to.service_level,
                        .global = GlobalRoute{walker.read<Gid>(), to.flow_label, to.gid_index,
                                              to.hop_limit, to.traffic_class}};
  std::construct_at(&wqe.target.datagram,
                    transport::DatagramTarget{address, Qpn{to.qp}, Qkey{to.qkey}});
}

/// Returns how many elements that took.
std::uint32_t read_operands(Walker& walker, SendWqe& wqe) {
  const auto remote = walker.read<RemoteElement>();
  wqe.remote_address = RemoteAddress{remote.address};
  wqe.rkey = Rkey{remote.key};
  if (!transport::is_atomic(wqe.opcode)) return 1;
  const auto operands = walker.read<AtomicElement>();
  wqe.atomic = {wqe.opcode == Opcode::compare_and_swap, operands.compare, operands.swap_or_add};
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

bool read_inline_data(Walker& walker, std::uint32_t elements, std::uint32_t length, SendWqe& wqe) {
  static_assert(sizeof wqe.target.inline_copy >= max_inline_bytes);
  std::byte* copy = reinterpret_cast<std::byte*>(&wqe.target);
  if (!copy_inline_data(walker, elements, length, copy)) return false;
  wqe.inlined = true;
  wqe.sges.add({address_of(copy), length, Lkey{}});
  return true;
}

memory::Segment segment_of(const GatherElement& entry) {
  return {std::uint64_t{entry.address_high} << 32 | entry.address_low, entry.length,
          Lkey{entry.key}};
}

bool read_body(Walker& walker, const SendHead& head, QpType type, SendWqe& wqe) {
  if (wqe.opcode == Opcode::local_invalidate) {
    wqe.immediate = head.xrc_srq;
    return head.size == 1;
  }
  std::uint32_t fixed = 3;
  if (type == QpType::gsi) {
    read_datagram(walker, wqe);
  } else {
    fixed = 1 + read_operands(walker, wqe);
  }
  if (head.size < fixed) return false;
  const std::uint32_t elements = head.size - fixed;
  if ((head.flags & SendHead::inlined) != 0) {
    return type != QpType::gsi && !transport::traits(wqe.opcode).fetches &&
           read_inline_data(walker, elements, head.length, wqe);
  }
  if (elements > max_segments) return false;
  for (std::uint32_t i = 0; i < elements; ++i) {
    const auto entry = walker.read<GatherElement>();
    if (entry.length != 0) wqe.sges.add(segment_of(entry));
  }
  return true;
}

void add(transport::ReceiveWqe& wqe, const ScatterElement& entry) {
  if (entry.length != 0) wqe.sges.add({entry.address, entry.length, Lkey{entry.key}});
}

/// A shared chain is reused as soon as any QP completes a receive, so a QP keeps the one it took.
struct TakenReceive {
  SharedHead head;
  std::array<ScatterElement, max_segments> entries;
};
static_assert(sizeof(TakenReceive) <= adapter::receive_note_words * sizeof(std::uint64_t));

}  // namespace

std::optional<Opcode> Codec::posted_opcode(const RingView& ring, std::uint32_t index) const {
  const std::uint32_t posted = rung_beyond(ring, index);
  if (posted == 0 || posted > max_requests) return std::nullopt;
  const auto code = raw(load<SendHead>(element_at(ring, find_send(ring, index))).type);
  return code < request_opcodes.size() ? request_opcodes[code] : adapter::unknown_opcode;
}

[[gnu::flatten]] void Codec::read_send(const RingView& ring, std::uint32_t index, Opcode opcode,
                                       QpType type, transport::SendWqe& wqe) const {
  const std::uint32_t position = find_send(ring, index);
  Walker walker(ring, position);
  const auto head = walker.read<SendHead>();
  keep(ring, index, position, head.size);

  wqe.opcode = opcode;
  wqe.signaled = (head.flags & SendHead::signaled) != 0;
  wqe.solicited = (head.flags & SendHead::solicited) != 0;
  wqe.fenced = (head.flags & SendHead::fence) != 0;
  wqe.inlined = false;
  wqe.span = 1;
  wqe.id = 0;
  wqe.immediate = head.immediate_or_key;
  wqe.srq = Srqn{head.xrc_srq};
  wqe.sges.clear();
  wqe.malformed = !read_body(walker, head, type, wqe);
}

std::uint32_t Codec::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  // The consumer of a QP's own queue says how many in a doorbell, that of a shared one in memory.
  const std::uint32_t posted =
      ring.detail != shared_chain
          ? rung_beyond(ring, consumed)
          : acquire<std::uint32_t>(ring.record + offsetof(SharedProducers, requests)) - consumed;
  return std::min(posted, ring.count);
}

void Codec::fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                          transport::ReceiveWqe& wqe) const {
  wqe.sges.clear();
  if (shared) {
    const auto taken = load<TakenReceive>(reinterpret_cast<const std::byte*>(ring.notes));
    wqe.id = taken.head.id;
    for (std::uint32_t i = 0; i < std::min<std::uint32_t>(taken.head.segments, max_segments); ++i) {
      add(wqe, taken.entries[i]);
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
  wqe.id = 0;
  add(wqe, first);
  for (std::uint32_t i = 1; i < count; ++i) add(wqe, walker.read<ScatterElement>());
}

std::uint32_t Codec::next_shared_slot(const RingView& ring, std::uint32_t slot) const {
  Walker walker(ring, slot < ring.count ? slot : 0);
  TakenReceive taken{walker.read<SharedHead>()};
  for (std::uint32_t i = 0; i < std::min<std::uint32_t>(taken.head.segments, max_segments); ++i) {
    taken.entries[i] = walker.read<ScatterElement>();
  }
  store(reinterpret_cast<std::byte*>(ring.notes), taken);
  return walker.position();
}

}  // namespace softhca::model::qedr
