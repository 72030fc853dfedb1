// The calls of an ibv_cq_ex.
#include "engine/wire.hpp"
#include "preload/interposer/context.hpp"
#include "preload/interposer/doorbells.hpp"
#include "preload/recording/recording.hpp"
#include "preload/strict/strict.hpp"
#include "preload/strict/verbs.hpp"

namespace softhca::preload::interposer {
namespace {

struct ExtendedCq {
  ibv_cq_ex provider;
  /// Of the completion in hand, if strict mode poisons its fields.
  std::optional<int> junk;
  /// The provider's own, where `provider` has the two that count open polls.
  decltype(ibv_cq_ex::start_poll) open_poll;
  decltype(ibv_cq_ex::end_poll) close_poll;
};

SOFTHCA_BULKY constinit ByAddress<ExtendedCq> extended_cqs;

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  const auto provider = extended_cqs.find(cq)->provider.start_poll;
  Session* session = Session::tidy();
  const int result = provider(cq, attributes);
  if (result != ENOENT) {
    pacer.note_completions(0, false);
    return result;
  }
  if (note_empty_poll(*ibv_cq_ex_to_cq(cq))) return Session::tidy(), provider(cq, attributes);
  if (session == nullptr) return result;
  auto* network = session->engine().wire();
  return network != nullptr && network->poll() ? provider(cq, attributes) : result;
}

// These are for a CQ whose index may lag; see CqLayout.

adapter::CqRecord* own_record(ibv_cq_ex* cq) {
  const Context* context = contexts.find(cq->context);
  return context->is_own() ? context->record_of(*ibv_cq_ex_to_cq(cq)) : nullptr;
}

/// The first poll shows that the consumer uses the provider, which keeps the index.
int open_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  adapter::CqRecord* record = own_record(cq);
  if (record != nullptr && std::atomic_ref(record->ignores_overrun).load() &&
      std::atomic_ref(record->ignores_overrun).exchange(false) &&
      std::atomic_ref(record->produced).load() > record->capacity &&
      !record->overrun.exchange(true)) {
    const Context& context = *contexts.find(cq->context);
    context.engine().announce(*context.adapter, *record, adapter::CqNews::overrun);
  }
  const int result = extended_cqs.find(cq)->open_poll(cq, attributes);
  if (result == 0 && record != nullptr) ++record->open_polls;
  return result;
}

void close_poll(ibv_cq_ex* cq) {
  extended_cqs.find(cq)->close_poll(cq);
  if (adapter::CqRecord* record = own_record(cq)) --record->open_polls;
}

// The rest are for strict mode, reports, traces and faults.

void hand_over(ibv_cq_ex* cq, ExtendedCq& state) {
  if (recording::is_on) recording::polled(cq, state.provider);
  state.junk = strict::hand_over(cq, state.provider);
}

int checked_start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  ExtendedCq& state = *extended_cqs.find(cq);
  if (const int error = injected_error(cq->context, fabric::Verb::poll_cq)) return error;
  const int result = start_poll(cq, attributes);
  if (result == 0) {
    hand_over(cq, state);
  } else {
    strict::end_poll(cq->handle, false);
  }
  return result;
}

int next_poll(ibv_cq_ex* cq) {
  ExtendedCq& state = *extended_cqs.find(cq);
  const int result = state.provider.next_poll(cq);
  if (result == 0) hand_over(cq, state);
  return result;
}

void end_poll(ibv_cq_ex* cq) {
  extended_cqs.find(cq)->provider.end_poll(cq);
  strict::end_poll(cq->handle, true);
}

template <auto Reader>
auto read_field(ibv_cq_ex* cq) {
  const ExtendedCq& state = *extended_cqs.find(cq);
  decltype((cq->*Reader)(cq)) junk{};
  if (!state.junk) return (state.provider.*Reader)(cq);
  std::memset(&junk, *state.junk, sizeof junk);
  return junk;
}

/// The fields that a failed completion lacks.
template <auto... Readers>
struct Fields {
  static void clear(ibv_cq_ex& cq) { ((cq.*Readers = nullptr), ...); }
  static void wrap(ibv_cq_ex& cq) {
    ((cq.*Readers = cq.*Readers != nullptr ? read_field<Readers> : nullptr), ...);
  }
};
using UndefinedFields =
    Fields<&ibv_cq_ex::read_opcode, &ibv_cq_ex::read_byte_len, &ibv_cq_ex::read_imm_data,
           &ibv_cq_ex::read_src_qp, &ibv_cq_ex::read_wc_flags, &ibv_cq_ex::read_slid,
           &ibv_cq_ex::read_sl, &ibv_cq_ex::read_dlid_path_bits>;

}  // namespace

void clear_extended_cq(ibv_cq_ex& cq) {
  cq.start_poll = nullptr;
  cq.read_qp_num = nullptr;
  UndefinedFields::clear(cq);
}

void wrap_extended_cq(ibv_cq_ex& cq, const adapter::CqRecord& record,
                      const adapter::Limits& limits) {
  const bool watched = contexts.find(cq.context)->checked;
  const auto wrapper = watched ? checked_start_poll : start_poll;
  if (cq.start_poll == nullptr || cq.start_poll == start_poll ||
      cq.start_poll == checked_start_poll)
    return;
  ExtendedCq& state = extended_cqs.add(&cq) = {cq};
  if (record.ignores_overrun && !limits.ignorable_overrun) {
    state.open_poll = std::exchange(state.provider.start_poll, open_poll);
    state.close_poll = std::exchange(state.provider.end_poll, close_poll);
  }
  // Another thread may be polling.
  std::atomic_thread_fence(std::memory_order_release);
  cq.end_poll = state.provider.end_poll;
  cq.start_poll = wrapper;
  if (watched) cq.next_poll = next_poll;
  if (!strict::is_on) return;
  cq.end_poll = end_poll;
  const auto read_opcode = cq.read_opcode;
  UndefinedFields::wrap(cq);
  if (limits.failures_have_opcodes) cq.read_opcode = read_opcode;
}

}  // namespace softhca::preload::interposer
