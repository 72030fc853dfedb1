// Strict mode, as the interposer sees it: posts and polls in the structs of verbs.h. Each keeps
// errno, and does nothing of its own in a process that has no sanitizer yet.
#pragma once

#include <infiniband/verbs.h>

#include <functional>
#include <optional>
#include <span>

#include "preload/strict/shadow.hpp"

namespace softhca::preload::strict {

/// The provider's call, and the doorbell. The functions that take one return its result.
using PostCall = std::function<int()>;

int post_list(ibv_qp* qp, ibv_send_wr* list, ibv_send_wr** bad, const PostCall& post);
int post_list(ibv_qp* qp, ibv_recv_wr* list, ibv_recv_wr** bad, const PostCall& post);
int post_list(ibv_srq* srq, ibv_recv_wr* list, ibv_recv_wr** bad, const PostCall& post);
int post_bind(ibv_qp* qp, const ibv_mw_bind& bind, const PostCall& post);

// The ibv_wr_* calls.
void begin_request(Requests& batch, const ibv_qp_ex& qp, ibv_wr_opcode opcode, std::uint32_t rkey,
                   std::uint64_t address);
void set_buffers(Request& request, const ibv_sge* list, std::size_t count, bool inlined);
int post_batch(const ibv_qp_ex& qp, Requests batch, const PostCall& post);

void arming(const ibv_cq& cq);
/// It may poison the fields that a failed completion lacks.
void polled(const ibv_cq& cq, std::span<ibv_wc> completions);

/// For an extended CQ's completion in hand. Gives the byte with which to poison those fields.
std::optional<int> hand_over(ibv_cq_ex* cq, const ibv_cq_ex& provider);
void end_poll(std::uint32_t cq_handle, bool found);

}  // namespace softhca::preload::strict
