// Reading send requests and receives from their chains.
#include <algorithm>

#include "adapter/condense.hpp"
#include "base/big_endian.hpp"
#include "model/qedr/formats.hpp"
#include "model/qedr/model.hpp"
#include "transport/burst.hpp"

namespace softhca::model::qedr {
namespace {

using transport::SendRequest;

/// The request that was read last. Its size is kept, since its elements may have been reused.
struct Bookmark {
  std::uint32_t index;
  std::uint32_t position : 24;
  /// 0: not read yet.
  std::uint32_t size : 8;
};

Bookmark bookmark_in(const RingView& chain) {
  auto mark = std::bit_cast<Bookmark>(*chain.notes);
  if (mark.position >= chain.count) mark.position = 0;
  return mark;
}

/// In one store, since this process may die at any moment.
void keep(const RingView& chain, std::uint32_t index, std::uint32_t position, std::uint32_t size) {
  const Bookmark mark{index, position & 0xffffff, static_cast<std::uint8_t>(size)};
  std::atomic_ref(*chain.notes)
      .store(std::bit_cast<std::uint64_t>(mark), std::memory_order_relaxed);
}

/// Every request between the bookmark and `index` is outstanding, and so still in the chain.
std::uint32_t find_send(const RingView& chain, std::uint32_t index) {
  const Bookmark mark = bookmark_in(chain);
  const auto head_at = [&](std::uint32_t at) { return load<SendHead>(element_at(chain, at)); };
  std::uint32_t position = mark.position;
  int distance = static_cast<std::int16_t>(index - mark.index);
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

/// The chain holds each eight bytes of it in reverse.
bool read_inline_data(Walker& walker, std::uint32_t elements, std::uint32_t length,
                      SendRequest& request) {
  static_assert(sizeof request.target.inline_copy >= max_inline_bytes);
  if (length > max_inline_bytes || elements != (length + element_size - 1) / element_size) {
    return false;
  }
  std::byte* copy = reinterpret_cast<std::byte*>(&request.target);
  for (std::size_t i = 0; i < elements; ++i) {
    const auto words = walker.read<std::array<Be64, 2>>();
    store(copy + i * element_size, std::array{words[0].get(), words[1].get()});
  }
  request.inlined = true;
  request.segments.add({address_of(copy), length, Lkey{}});
  return true;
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
    if (entry.length == 0) continue;
    request.segments.add({std::uint64_t{entry.address_high} << 32 | entry.address_low, entry.length,
                          Lkey{entry.key}});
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

[[gnu::flatten]] Model::Fetched Model::fetch_plain(const RingView& ring, std::uint32_t index,
                                                   transport::PlainRequest& plain) const {
  transport::SendRequest request;
  if (!fetch_send(ring, index, QpType::rc, request)) return Fetched::nothing;
  return adapter::condense(request, rung_beyond(ring, index) == 1, plain);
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
  const std::uint32_t start = step(ring, mark.position, mark.index == position ? 0 : mark.size);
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
