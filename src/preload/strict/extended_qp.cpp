// The ibv_wr_* calls of an ibv_qp_ex. The provider's lock guards the batch from start to complete.
#include "preload/strict/wrappers.hpp"

namespace softhca::preload::strict {
namespace {

struct QpCalls {
  ibv_qp_ex next;
  Requests batch;
};

constinit Replaced<QpCalls> qps;

/// Returns the replaced calls.
const ibv_qp_ex& begin_request(ibv_qp_ex* qp, ibv_wr_opcode opcode, std::uint32_t rkey = 0,
                               std::uint64_t address = 0) {
  QpCalls& calls = qps.of(qp);
  aim(calls.batch.emplace_back(send_request(qp->wr_id, opcode, qp->wr_flags, CallSite::here())),
      rkey, address);
  return calls.next;
}

template <auto Call, ibv_wr_opcode Code, class... Arguments>
void wr_plain(ibv_qp_ex* qp, Arguments... arguments) {
  (begin_request(qp, Code).*Call)(qp, arguments...);
}

template <auto Call, ibv_wr_opcode Code, class... Arguments>
void wr_remote(ibv_qp_ex* qp, std::uint32_t rkey, std::uint64_t address, Arguments... arguments) {
  (begin_request(qp, Code, rkey, address).*Call)(qp, rkey, address, arguments...);
}

const ibv_qp_ex& set_buffers(ibv_qp_ex* qp, const ibv_sge* list, std::size_t count, bool inlined) {
  QpCalls& calls = qps.of(qp);
  if (calls.batch.empty()) return calls.next;
  Request& request = calls.batch.back();
  request.inlined = inlined;
  add_buffers(request, list, count);
  if (!transport::traits(request.opcode).sends)
    aim(request, raw(request.rkey), request.remote.begin);
  return calls.next;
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

void wr_abort(ibv_qp_ex* qp) {
  QpCalls& calls = qps.of(qp);
  calls.batch.clear();
  calls.next.wr_abort(qp);
}

int wr_complete(ibv_qp_ex* qp) {
  QpCalls& calls = qps.of(qp);
  Requests batch = std::exchange(calls.batch, {});
  Sanitizer* sanitizer = Sanitizer::current();
  if (sanitizer == nullptr) return calls.next.wr_complete(qp);
  const std::size_t count = batch.size();
  int result = 0;
  sanitizer->post_sends(Handle{qp->qp_base.handle}, std::move(batch),
                        Sanitizer::Serialised::by_provider, [&] {
                          result = calls.next.wr_complete(qp);
                          return result == 0 ? count : 0;
                        });
  return result;
}

template <class Call>
void replace(Call& call, std::type_identity_t<Call> with) {
  if (call != nullptr) call = with;
}

}  // namespace

void wrap_extended_qp(ibv_qp_ex& qp) {
  using Qp = ibv_qp_ex;
  qps.of(&qp) = {qp};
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
  replace(qp.wr_abort, wr_abort);
  replace(qp.wr_complete, wr_complete);
}

}  // namespace softhca::preload::strict
