#include "abi/uverbs/doorbell_pages.hpp"

#include "adapter/queue_pair.hpp"

namespace softhca::uverbs {
namespace {

/// `record_of` gives a live queue's doorbell by its number, or 0.
template <class RecordOf>
std::optional<std::uint64_t> sole_page(const adapter::Context& context, adapter::RingKind kind,
                                       std::uint32_t number, RecordOf record_of) {
  const auto page_of = [&](std::uint32_t queue) {
    return page_floor(context.doorbell_pages +
                      context.adapter().model().doorbell_offset(kind, queue));
  };
  const std::uint64_t page = page_of(number);
  if (page_floor(record_of(number)) != page) return std::nullopt;
  for (const int direction : {-1, 1}) {
    for (std::uint32_t other = number + direction; page_of(other) == page; other += direction) {
      if (page_floor(record_of(other)) == page) return std::nullopt;
    }
  }
  return page;
}

}  // namespace

std::optional<std::uint64_t> sole_doorbell_page(const adapter::Object& object) {
  const adapter::Context& context = object.context();
  const adapter::Adapter& adapter = context.adapter();
  if (context.doorbell_pages == 0) return std::nullopt;
  if (const auto* qp = dynamic_cast<const adapter::QueuePair*>(&object)) {
    return sole_page(
        context, adapter::RingKind::send, adapter.state().index_of_qp(qp->core().identity()),
        [&](std::uint32_t index) {
          return adapter.qps.contains(index) ? adapter.state().qp(index).send_ring.record : 0;
        });
  }
  if (const auto* cq = dynamic_cast<const adapter::CompletionQueue*>(&object)) {
    return sole_page(
        context, adapter::RingKind::completion, raw(cq->number()), [&](std::uint32_t number) {
          const adapter::Cqn other{number};
          return adapter.cqs.contains(other) ? adapter.state().cq(other).ring.record : 0;
        });
  }
  return std::nullopt;
}

void give_back_page(const adapter::Context& context, std::uint64_t page) {
  if (const memory::Space* space = context.adapter().site().spaces.find(context.owner())) {
    punch_hole(space->handles().shared_file.get(), page, page_size());
  }
}

}  // namespace softhca::uverbs
