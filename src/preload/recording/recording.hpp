// Counting a program's work for `run --report`, and writing it down for `run --trace`.
// All of it keeps errno. `posted` and `polled` are only called if it is on.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <span>

#include "base/bytes.hpp"
#include "base/result.hpp"
#include "fabric/faults/spec.hpp"

namespace softhca::preload {

class Session;

namespace recording {

/// Set when a process joins whose run keeps a log. It outlasts a fork.
inline constinit std::atomic<bool> is_on{false};

/// Returns whether the run is traced.
bool start(Session& session);

/// The time for the event of a post, or of a verb; zero if none will be written.
Instant time_for_work();
Instant time_for_verb();

/// A request that has been posted. `ibv_wr_*` has no struct for it.
struct Send {
  std::uint64_t id = 0;
  ibv_wr_opcode opcode{};
  unsigned flags = 0;
  std::uint64_t length = 0;
};

std::uint64_t length_of(const ibv_sge* list, std::size_t count);

void posted(const ibv_qp* qp, const Send& send, Instant began);
/// `end` is the first request that was refused, or null.
void posted(const ibv_qp* qp, const ibv_send_wr* list, const ibv_send_wr* end, Instant began);
void posted(const ibv_qp* qp, const ibv_recv_wr* list, const ibv_recv_wr* end, Instant began);
void posted(const ibv_srq* srq, const ibv_recv_wr* list, const ibv_recv_wr* end, Instant began);

void polled(std::span<const ibv_wc> completions);
/// An extended CQ's completion in hand.
void polled(ibv_cq_ex* cq, const ibv_cq_ex& provider);

/// Does nothing if `began` is zero.
void called(std::optional<fabric::Verb> verb, std::optional<Qpn> qp, Instant began,
            const Result<>& result);
/// `response` is the one to GET_EVENT.
void took_cm_event(ByteView response);

}  // namespace recording
}  // namespace softhca::preload
