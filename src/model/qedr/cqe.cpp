// Writing CQEs.
#include <algorithm>
#include <span>

#include "model/qedr/codec.hpp"
#include "model/qedr/formats.hpp"

namespace softhca::model::qedr {
namespace {

/// The notes hold the place of the entry that was begun last, so `index` is that or the next.
CqPlace place_of(const RingView& cq, std::uint32_t index) {
  auto place = std::bit_cast<CqPlace>(*cq.notes);
  if (place.index != index) place.advance(cq);
  return place;
}

std::uint8_t code_of(Status status, std::span<const Status> statuses) {
  auto found = std::ranges::find(statuses, status);
  if (found == statuses.end())
    found = std::ranges::find(statuses, Status::local_qp_operation_error);
  return static_cast<std::uint8_t>(found - statuses.begin());
}

std::uint8_t receive_flags(Opcode sent) {
  switch (sent) {
    case Opcode::write_with_immediate: return CompletionTail::written | CompletionTail::immediate;
    case Opcode::send_with_immediate: return CompletionTail::immediate;
    case Opcode::send_with_invalidate: return CompletionTail::invalidated;
    default: return 0;
  }
}

CompletionEntry send_entry(const transport::Cqe& cqe) {
  return {.sends_or_id = static_cast<std::uint16_t>(cqe.index + 1),
          .tail = {.status = code_of(cqe.status, send_statuses)}};
}

CompletionEntry receive_entry(const transport::Cqe& cqe,
                              const adapter::CompletionContext& context) {
  CompletionType type = context.from_srq ? CompletionType::shared_receive : CompletionType::receive;
  if (context.srq) type = CompletionType::xrc_receive;
  return {.sends_or_id = cqe.id,
          .immediate_or_key = cqe.immediate,
          .length = cqe.length,
          .sender = std::uint32_t{cqe.origin.service_level} << 24 | raw(cqe.origin.qp),
          .tail = {
              static_cast<std::uint16_t>(context.srq ? raw(*context.srq) : cqe.index + 1),
              static_cast<std::uint8_t>(CompletionTail::flags_of(type) | receive_flags(cqe.opcode)),
              code_of(cqe.status, receive_statuses)}};
}

}  // namespace

/// A new chain is zero, which is empty, and a CQ cannot be resized.
void Codec::clear_completions(const RingView& /*ring*/, std::uint32_t /*index*/) const {}

std::uint32_t Codec::switch_completions(const RingView& /*from*/, const RingView& /*to*/,
                                        std::uint32_t produced) const {
  return produced;
}

std::uint32_t Codec::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return produced - acquire<std::uint32_t>(ring.record + offsetof(CqDoorbell, consumed));
}

void Codec::write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                             const adapter::CompletionContext& context) const {
  const CqPlace place = place_of(ring, index);
  std::atomic_ref(*ring.notes)
      .store(std::bit_cast<std::uint64_t>(place), std::memory_order_relaxed);
  CompletionEntry entry = context.is_send ? send_entry(cqe) : receive_entry(cqe, context);
  entry.handle = context.handle != 0 ? context.handle : raw(context.qp);
  entry.tail.flags |= place.toggle();
  std::memcpy(element_at(ring, place.position()), &entry, offsetof(CompletionEntry, tail));
  publish(place.tail_in(ring), std::bit_cast<std::uint32_t>(entry.tail));
}

bool Codec::completion_written(const RingView& ring, std::uint32_t index) const {
  return place_of(ring, index).written(ring);
}

/// libqedr would follow the handle into freed memory. It steps over a receive of an XRC SRQ that
/// it does not know, and no SRQ has number 0.
std::uint32_t Codec::void_completions(const RingView& ring, std::uint32_t produced,
                                      std::uint64_t handle, adapter::QpEnd end) const {
  std::uint32_t shared = 0;
  CqPlace place = place_of(ring, produced);
  for (std::uint32_t left = std::min(completions_unread(ring, produced), ring.count); left != 0;
       --left) {
    place.go_back(ring);
    const auto entry = load<CompletionEntry>(element_at(ring, place.position()));
    const bool from_srq = entry.tail.type() == CompletionType::shared_receive;
    // A reset leaves what libqedr needs to read such an entry.
    if (entry.handle != handle || (from_srq && end == adapter::QpEnd::reset)) continue;
    if (from_srq) ++shared;
    const CompletionTail nobodys{
        .flags = static_cast<std::uint8_t>(CompletionTail::flags_of(CompletionType::xrc_receive) |
                                           place.toggle())};
    publish(place.tail_in(ring), std::bit_cast<std::uint32_t>(nobodys));
  }
  return shared;
}

/// libqedr counts a place as taken until it has read its entry, so the SRQ gets that many more.
/// Its struct is private. The size is known by the address that follows it, and never written.
void Codec::free_srq_places(memory::Space& owner, std::uint64_t srq, const adapter::Ring& ring,
                            std::uint32_t count) const {
  struct Sizes {
    std::uint32_t segments, requests;
    std::uint64_t chain;
  } sizes{};
  constexpr std::uint64_t most_before = 512;
  for (std::uint64_t at = srq; at < srq + most_before; at += alignof(Sizes)) {
    const memory::LocalBytes local{reinterpret_cast<std::byte*>(&sizes), sizeof sizes};
    if (owner.read(at, local) != memory::Reached::yes) return;
    if (sizes.chain != ring.entries) continue;
    sizes.requests += count;
    owner.write(at, {local.data, offsetof(Sizes, chain)});
    return;
  }
}

/// The doorbell repeats a request until its event has been read, so it cannot show a new one.
Notify Codec::armed_for(const RingView& /*cq*/, std::uint32_t /*events*/) const {
  return Notify::none;
}

Notify Codec::take_arm_request(const RingView& cq) const {
  std::atomic_ref flags(
      *reinterpret_cast<std::uint8_t*>(cq.record + offsetof(CqDoorbell, arm_flags)));
  const std::uint8_t asked = flags.load() != 0 ? flags.exchange(0) : 0;
  if ((asked & CqDoorbell::arm_any) != 0) return Notify::any;
  return (asked & CqDoorbell::arm_solicited) != 0 ? Notify::solicited : Notify::none;
}

}  // namespace softhca::model::qedr
