// Completions on their way to the program, and arming.
#include "preload/strict/sanitizer.hpp"
#include "preload/strict/words.hpp"

namespace softhca::preload::strict {
namespace {

/// A QP that is stuck on RNR has no completion that would draw a look.
constexpr std::uint64_t polls_between_rounds = 256;
/// Time for another process's message to land between a poll and the arming.
constexpr timespec gap_before_arming{.tv_nsec = 200'000};

Requests::iterator find_send(ShadowQp& qp, const Polled& completion) {
  for (auto at = qp.sends.begin(); at != qp.sends.end(); ++at) {
    const bool succeeded = completion.status == Status::success;
    if (succeeded && !qp.has_begun(*at)) break;
    if (at->id == completion.id && (at->signaled || !succeeded)) return at;
  }
  return qp.sends.end();
}

}  // namespace

ShadowQp* Sanitizer::sender_of(ShadowCq& cq, const Polled& completion) {
  if (completion.qp) {
    const auto found = qps_by_number_.find({cq.adapter.index, *completion.qp});
    return found != qps_by_number_.end() && found->second->send_cq == &cq ? found->second : nullptr;
  }
  ShadowQp* first = nullptr;
  for (ShadowQp* qp : cq.qps) {
    if (find_send(*qp, completion) == qp->sends.end()) continue;
    if (first != nullptr) first->in_doubt = qp->in_doubt = true;
    if (first == nullptr) first = qp;
  }
  return first;
}

void Sanitizer::check_failure(const Request& request, Status status) {
  if (!checks(Check::dereg)) return;
  if (status == Status::local_protection_error && request.deregistered_at != nullptr) {
    reporter_.finding(Check::dereg, request.site, [&] {
      return "a message came for " + request.title() + ", whose region had been deregistered" +
             "\ndestroy the QP, or move it to IBV_QPS_ERR, first" + request.origin() +
             "\nderegistered at:" + request.deregistered_at->backtrace();
    });
  }
  if (status != Status::remote_access_error || !request.had_remote_region) return;
  const auto peer = engine::peer_of(engine_, request.qp->adapter, request.qp->record);
  if (!peer || locate(engine_.site().fabric.state(), peer->adapter, request.rkey,
                      request.remote.begin, request.remote.size())) {
    return;
  }
  reporter_.finding(Check::dereg, request.site, [&] {
    return "the peer's region was deregistered while " + request.title() + " was in flight\nrkey " +
           hex(raw(request.rkey)) + " was good for " + text_of(request.remote) + " at the post" +
           "\nlet the peer have the region back only after the completion" + request.origin();
  });
}

/// The last look at its buffers, which are the program's again from here on.
void Sanitizer::settle(Request& request) {
  if (std::exchange(request.settled, true) || !request.signaled) return;
  const bool may_know = request.qp->in_doubt || request.qp->arrivals() != request.arrivals;
  if (!may_know && !check_lost_memory(request)) check_unchanged(request);
}

/// A message that it has received may tell the program that its own have arrived.
void Sanitizer::settle_all_begun() {
  std::erase_if(sending_, [&](ShadowQp* qp) {
    bool all = true;
    for (auto at = qp->sends.rbegin(); at != qp->sends.rend() && !at->settled; ++at) {
      if (qp->has_begun(*at)) {
        settle(*at);
      } else {
        all = false;
      }
    }
    return all;
  });
}

bool Sanitizer::retire_send(ShadowCq& cq, const Polled& completion) {
  ShadowQp* qp = sender_of(cq, completion);
  if (qp == nullptr) return false;
  check_rnr(*qp);
  const auto request = find_send(*qp, completion);
  if (request == qp->sends.end()) return false;
  if (completion.status == Status::success) {
    settle(*request);
  } else {
    check_failure(*request, completion.status);
    buffers_.restore(*request, std::nullopt);
  }
  Requests retired;
  // On SRD a completion says nothing of earlier requests.
  const bool in_order = qp->record.connection.parameters.type != QpType::srd;
  retired.splice(retired.end(), qp->sends, in_order ? qp->sends.begin() : request,
                 std::next(request));
  drop(retired);
  return true;
}

bool Sanitizer::retire_receive(ShadowCq& cq, const Polled& completion) {
  const auto retire_from = [&](ShadowReceives& queue) {
    const auto request = std::ranges::find(queue.requests, completion.id, &Request::id);
    if (request == queue.requests.end()) return false;
    if (completion.status != Status::success) {
      check_failure(*request, completion.status);
    } else if (completion.filled.value_or(0) != 0) {
      check_lost_memory(*request);
    }
    buffers_.restore(*request, completion.filled);
    buffers_.remove(*request);
    queue.requests.erase(request);
    return true;
  };
  const auto named = qps_by_number_.find({cq.adapter.index, completion.qp.value_or(Qpn{})});
  if (named == qps_by_number_.end()) {
    return std::ranges::any_of(cq.receive_queues,
                               [&](auto& queue) { return retire_from(*queue.first); });
  }
  ShadowQp& qp = *named->second;
  qp.expects_reply = false;
  return qp.receive_cq == &cq && retire_from(*qp.receives);
}

void Sanitizer::completed(Handle handle, std::span<Polled> completions) {
  const std::lock_guard lock(mutex_);
  ShadowCq* cq = find(cqs_, handle);
  if (cq == nullptr) return;
  bool received = false;
  for (Polled& completion : completions) {
    if (completion.status != Status::success) {
      if (checks(Check::error_fields)) reporter_.note(Check::error_fields);
      completion.is_receive = !retire_send(*cq, completion) && retire_receive(*cq, completion);
    } else if (completion.is_receive) {
      retire_receive(*cq, completion);
      received = true;
    } else {
      retire_send(*cq, completion);
    }
  }
  if (received) settle_all_begun();
  received_ = received_ || received;
}

void Sanitizer::polled(Handle handle, bool found) {
  const std::lock_guard lock(mutex_);
  if (ShadowCq* cq = find(cqs_, handle)) {
    cq->last_poll_was_empty = !found;
    check_overrun(*cq);
    if (cq->silent_arming) end_silent_arming(*cq);
  }
  pacer_.tick(std::exchange(received_, false));
  if (++polls_ % polls_between_rounds != 0) return;
  for (auto& [id, qp] : qps_) check_rnr(qp);
}

void Sanitizer::check_overrun(const ShadowCq& cq) {
  if (!checks(Check::cq_size) || !cq.record.overrun.load()) return;
  reporter_.finding(Check::cq_size, cq.site, [&] {
    return "CQ " + hex(cq.number) + " has overrun, which is fatal to it and its QPs\nit holds " +
           count_of(cq.record.capacity, "completion") + ", and its queues hold " +
           count_of(cq.send_depth, "send") + " and " + count_of(cq.receive_depth, "receive") +
           "; make it that large, or poll it sooner" +
           (cq.latest ? "\nits latest request is " + cq.latest->title() + "," + cq.latest->origin()
                      : "") +
           "\nthe CQ was created at:" + cq.site.backtrace();
  });
}

void Sanitizer::arming(Handle handle, const CallSite& site) {
  if (!checks(Check::notify)) return;
  std::unique_lock lock(mutex_);
  ShadowCq* cq = find(cqs_, handle);
  if (cq == nullptr || cq->overslept || cq->record.channel.load() == adapter::ChannelId::none)
    return;
  pacer_.finish_all();
  if (cq->last_poll_was_empty && chance_.about(polls_).below(2) == 0) {
    lock.unlock();
    ::syscall(SYS_nanosleep, &gap_before_arming, nullptr);
    lock.lock();
  }
  if (!engine::silence(engine_, cq->adapter, cq->record)) return;
  reporter_.note(Check::notify);
  cq->silent_arming = site;
  cq->events_before_arming = cq->record.events.load().delivered;
}

/// The program has polled since it armed, as it should. Or it has slept until the daemon woke it.
void Sanitizer::end_silent_arming(ShadowCq& cq) {
  const CallSite site = *std::exchange(cq.silent_arming, std::nullopt);
  if (!cq.record.overslept.exchange(false)) {
    engine::end_silence(engine_, cq.adapter, cq.record);
    return;
  }
  cq.overslept = true;
  const bool took_event = cq.record.events.load().delivered != cq.events_before_arming;
  const bool would_hang = took_event && cq.serves_connections;
  reporter_.report(would_hang ? Severity::finding : Severity::warning, Check::notify, site, [&] {
    return std::string(took_event ? "the program waited for an event of CQ "
                                  : "the program may have waited for an event of CQ ") +
           hex(cq.number) +
           " that need never come\na completion was there before ibv_req_notify_cq, "
           "which promises an event only for later ones; it got one after " +
           text_of(engine::longest_silence) +
           "\npoll the CQ once more after arming it, and only then wait" +
           "\narmed at:" + site.backtrace() +
           (cq.latest ? "\nits latest request is " + cq.latest->title() + "," + cq.latest->origin()
                      : "");
  });
}

}  // namespace softhca::preload::strict
