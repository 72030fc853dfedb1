// The ibv_wr_* calls of an ibv_qp_ex. The provider's lock guards the batch from start to complete.
#include "memory/coming_lines.hpp"
#include "preload/interposer/context.hpp"
#include "preload/interposer/doorbells.hpp"
#include "preload/interposer/refusals.hpp"
#include "preload/recording/recording.hpp"
#include "preload/strict/strict.hpp"
#include "preload/strict/verbs.hpp"

namespace softhca::preload::interposer {
namespace {

struct ExtendedQp {
  ibv_qp_ex provider;
  const Context* context;
  /// Strict mode or a report wants each request written down, or a fault may fail the post.
  bool watched = false;
  strict::Requests batch;
  std::vector<recording::Send> sends;
};

SOFTHCA_BULKY constinit ByAddress<ExtendedQp> extended_qps;

template <class Post>
[[gnu::noinline]] int complete_watched(ibv_qp_ex* qp, ExtendedQp& state, Post post) {
  if (const int error =
          injected_error(qp->qp_base.context, fabric::Verb::post_send, Qpn{qp->qp_base.qp_num})) {
    ibv_wr_abort(qp);
    return error;
  }
  // The provider lets the next thread in before this is done. One request needs no allocation.
  std::vector<recording::Send> several;
  const std::optional one = state.sends.size() == 1 ? std::optional(state.sends[0]) : std::nullopt;
  if (!one) several.swap(state.sends);
  state.sends.clear();
  const Instant began = recording::time_for_work();
  const int result =
      strict::is_on ? strict::post_batch(*qp, std::exchange(state.batch, {}), post) : post();
  if (result != 0) return result;
  if (one) recording::posted(&qp->qp_base, *one, began);
  for (const recording::Send& send : several) recording::posted(&qp->qp_base, send, began);
  return 0;
}

int wr_complete(ibv_qp_ex* qp) {
  ExtendedQp& state = *extended_qps.find(qp);
  const Context& context = *state.context;
  const auto provider = [&] { return state.provider.wr_complete(qp); };
  adapter::QpRecord* record = context.is_own() ? context.record_of(qp->qp_base) : nullptr;
  const auto post = [&] {
    if (record == nullptr) return provider();
    const int result = post_and_ring(context, *record, provider);
    return result == 0 ? 0 : explain_wr_complete(result, context, qp);
  };
  return state.watched ? complete_watched(qp, state, post) : post();
}

/// The calls that follow it write to the send queue.
void wr_start(ibv_qp_ex* qp) {
  memory::coming_lines.ask_for();
  // A child that no fork handler saw gets its own queues first.
  static_cast<void>(Session::current());
  ibv_qp_ex& provider = extended_qps.find(qp)->provider;
  provider.wr_start(qp);
  // A provider may put in another function whenever the QP's state changes.
  if (qp->wr_complete != wr_complete) [[unlikely]] {
    provider.wr_complete = std::exchange(qp->wr_complete, wr_complete);
  }
}

// The rest write each request down.

/// Returns the provider's calls.
const ibv_qp_ex& begin_request(ibv_qp_ex* qp, ibv_wr_opcode opcode, std::uint32_t rkey,
                               std::uint64_t address) {
  ExtendedQp& state = *extended_qps.find(qp);
  if (strict::is_on) strict::begin_request(state.batch, *qp, opcode, rkey, address);
  if (recording::is_on) state.sends.push_back({qp->wr_id, opcode, qp->wr_flags});
  return state.provider;
}

template <auto Call, ibv_wr_opcode Code, class... Arguments>
void wr_plain(ibv_qp_ex* qp, Arguments... arguments) {
  (begin_request(qp, Code, 0, 0).*Call)(qp, arguments...);
}

template <auto Call, ibv_wr_opcode Code, class... Arguments>
void wr_remote(ibv_qp_ex* qp, std::uint32_t rkey, std::uint64_t address, Arguments... arguments) {
  (begin_request(qp, Code, rkey, address).*Call)(qp, rkey, address, arguments...);
}

/// Returns the provider's calls.
const ibv_qp_ex& set_buffers(ibv_qp_ex* qp, const ibv_sge* list, std::size_t count, bool inlined) {
  ExtendedQp& state = *extended_qps.find(qp);
  if (!state.batch.empty()) strict::set_buffers(state.batch.back(), list, count, inlined);
  if (!state.sends.empty()) state.sends.back().length = recording::length_of(list, count);
  return state.provider;
}

void wr_set_sge(ibv_qp_ex* qp, std::uint32_t lkey, std::uint64_t address, std::uint32_t length) {
  const ibv_sge entry{address, length, lkey};
  set_buffers(qp, &entry, 1, (qp->wr_flags & IBV_SEND_INLINE) != 0)
      .wr_set_sge(qp, lkey, address, length);
}

void wr_set_sge_list(ibv_qp_ex* qp, std::size_t count, const ibv_sge* list) {
  set_buffers(qp, list, count, (qp->wr_flags & IBV_SEND_INLINE) != 0)
      .wr_set_sge_list(qp, count, list);
}

ibv_sge entry_for(const void* data, std::size_t length) {
  return {address_of(data), static_cast<std::uint32_t>(length)};
}

void wr_set_inline_data(ibv_qp_ex* qp, void* data, std::size_t length) {
  const ibv_sge entry = entry_for(data, length);
  set_buffers(qp, &entry, 1, true).wr_set_inline_data(qp, data, length);
}

void wr_set_inline_data_list(ibv_qp_ex* qp, std::size_t count, const ibv_data_buf* list) {
  std::vector<ibv_sge> entries;
  for (const ibv_data_buf& piece : std::span(list, count))
    entries.push_back(entry_for(piece.addr, piece.length));
  set_buffers(qp, entries.data(), count, true).wr_set_inline_data_list(qp, count, list);
}

void wr_set_ud_addr(ibv_qp_ex* qp, ibv_ah* address, std::uint32_t number, std::uint32_t qkey) {
  ExtendedQp& state = *extended_qps.find(qp);
  if (!state.batch.empty()) state.batch.back().address_handle = address;
  state.provider.wr_set_ud_addr(qp, address, number, qkey);
}

void wr_abort(ibv_qp_ex* qp) {
  ExtendedQp& state = *extended_qps.find(qp);
  state.batch.clear();
  state.sends.clear();
  state.provider.wr_abort(qp);
}

template <class Call>
void replace(Call& call, std::type_identity_t<Call> with) {
  if (call != nullptr) call = with;
}

}  // namespace

void wrap_extended_qp(ibv_qp_ex& qp) {
  using Qp = ibv_qp_ex;
  if (qp.wr_start == nullptr || qp.wr_start == wr_start) return;
  const Context* context = contexts.find(qp.qp_base.context);
  const bool watched = context->checked;
  extended_qps.add(&qp) = {qp, context, watched};
  replace(qp.wr_start, wr_start);
  replace(qp.wr_complete, wr_complete);
  if (!watched) return;
  replace(qp.wr_send, wr_plain<&Qp::wr_send, IBV_WR_SEND>);
  replace(qp.wr_send_imm, wr_plain<&Qp::wr_send_imm, IBV_WR_SEND_WITH_IMM>);
  replace(qp.wr_send_inv, wr_plain<&Qp::wr_send_inv, IBV_WR_SEND_WITH_INV>);
  replace(qp.wr_local_inv, wr_plain<&Qp::wr_local_inv, IBV_WR_LOCAL_INV>);
  replace(qp.wr_bind_mw, wr_plain<&Qp::wr_bind_mw, IBV_WR_BIND_MW>);
  replace(qp.wr_rdma_write, wr_remote<&Qp::wr_rdma_write, IBV_WR_RDMA_WRITE>);
  replace(qp.wr_rdma_write_imm, wr_remote<&Qp::wr_rdma_write_imm, IBV_WR_RDMA_WRITE_WITH_IMM>);
  replace(qp.wr_rdma_read, wr_remote<&Qp::wr_rdma_read, IBV_WR_RDMA_READ>);
  replace(qp.wr_atomic_cmp_swp, wr_remote<&Qp::wr_atomic_cmp_swp, IBV_WR_ATOMIC_CMP_AND_SWP>);
  replace(qp.wr_atomic_fetch_add, wr_remote<&Qp::wr_atomic_fetch_add, IBV_WR_ATOMIC_FETCH_AND_ADD>);
  replace(qp.wr_atomic_write, wr_remote<&Qp::wr_atomic_write, IBV_WR_ATOMIC_WRITE>);
  replace(qp.wr_set_sge, wr_set_sge);
  replace(qp.wr_set_sge_list, wr_set_sge_list);
  replace(qp.wr_set_inline_data, wr_set_inline_data);
  replace(qp.wr_set_inline_data_list, wr_set_inline_data_list);
  replace(qp.wr_set_ud_addr, wr_set_ud_addr);
  replace(qp.wr_abort, wr_abort);
}

}  // namespace softhca::preload::interposer
