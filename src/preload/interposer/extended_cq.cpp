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

// The rest are for strict mode, reports and traces.

void hand_over(ibv_cq_ex* cq, ExtendedCq& state) {
  if (recording::is_on) recording::polled(cq, state.provider);
  state.junk = strict::hand_over(cq, state.provider);
}

int checked_start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  ExtendedCq& state = *extended_cqs.find(cq);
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

void wrap_extended_cq(ibv_cq_ex& cq) {
  const bool watched = strict::is_on || recording::is_on;
  const auto wrapper = watched ? checked_start_poll : start_poll;
  if (cq.start_poll == nullptr || cq.start_poll == wrapper) return;
  extended_cqs.add(&cq) = {cq};
  // Another thread may be polling.
  std::atomic_thread_fence(std::memory_order_release);
  cq.start_poll = wrapper;
  if (watched) cq.next_poll = next_poll;
  if (!strict::is_on) return;
  cq.end_poll = end_poll;
  const auto read_opcode = cq.read_opcode;
  UndefinedFields::wrap(cq);
  // A failed completion of an EFA has its opcode, and libfabric relies on that.
  if (cq.context->device->node_type == IBV_NODE_UNSPECIFIED) cq.read_opcode = read_opcode;
}

}  // namespace softhca::preload::interposer
