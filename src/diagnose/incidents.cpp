#include "diagnose/incidents.hpp"

#include "diagnose/causes.hpp"
#include "diagnose/srd_causes.hpp"
#include "transport/verdict.hpp"

namespace softhca::daemon {
namespace {

using engine::Incident;
using transport::Timer;

constexpr Duration look_period = std::chrono::milliseconds(100);
/// A receiver that has taken this many datagrams is in business, and may only be slow.
constexpr std::uint32_t busy_receiver = 32;

std::string_view event_name(EventType type) {
  if (type == EventType::qp_access_error) return "IBV_EVENT_QP_ACCESS_ERR";
  return type == EventType::qp_invalid_request ? "IBV_EVENT_QP_REQ_ERR" : "IBV_EVENT_QP_FATAL";
}

std::string consequence(const Qp& qp, QpState state) {
  if (qp.type() == QpType::srd) return "an SRD QP stays usable: only this request has failed";
  return say("the QP is now in {}, which flushes its other {} with IBV_WC_WR_FLUSH_ERR",
             {state, state == QpState::sqe ? "sends" : "requests"});
}

/// Entries that the kernel itself would read have the wr_id in them.
std::optional<std::uint64_t> id_of(const Qp& qp, const RequestFacts& request) {
  if (!qp.adapter().model().identity().rings_by_command) return std::nullopt;
  return request.id;
}

/// Whether the timer that is running makes it a long stall, and not an error that is about to come.
bool is_long(const Scene& scene, const Qp& qp, Instant since, Instant now) {
  const transport::RequesterState& state = qp.record().sending.state;
  if (state.timer == Timer::receiver_not_ready) {
    return std::max(now, state.timer_started ? state.deadline : now) - since >= Incidents::patience;
  }
  const std::uint8_t timeout = qp.record().path().timeout;
  if (timeout == 0) return now - since >= Incidents::patience;
  const int tries_left = qp.parameters().retry_count + 1 - qp.record().sending.rc.retries;
  return now - since >= 2 * Incidents::patience &&
         tries_left * transport::acknowledgement_timeout(timeout) >= 2 * Incidents::patience &&
         (qp.record().sending.route.foreign || !has_left(scene, qp.record().destination));
}

}  // namespace

void Incidents::report(const Incident& incident, bool by_program) {
  if (raw(incident.request.opcode) >= transport::opcode_traits.size()) return;
  if (incident.kind == Incident::Kind::overrun) return overrun(incident);
  if (const auto stale = incident.reason.as<reasons::StaleKey>()) {
    return journal_.tell(
        ProcessId{stale->owner}, Tone::explanation,
        {describe(*stale),
         {"a key keeps the pages that it was registered with, so it does not reach what lies at "
          "that address now",
          "deregister memory before giving it up, and register new memory anew"}},
        incident.count);
  }
  const std::optional<Qp> qp = scene_.find(incident.qp);
  if (incident.kind == Incident::Kind::dropped) return dropped(qp, incident);
  if (!qp || scene_.program(qp->owner()) == nullptr) return;
  switch (incident.kind) {
    case Incident::Kind::stalled:
    case Incident::Kind::request_failed:
      return qp->type() == QpType::srd ? troubled(*qp, incident) : request_failed(*qp, incident);
    case Incident::Kind::request_flushed: return request_flushed(*qp, incident, by_program);
    case Incident::Kind::responder_failed: return responder_failed(*qp, incident);
    default:
      if (by_program) posted_early(*qp, incident);
  }
}

void Incidents::note_error(const Qp& qp, const std::string& what, const Lines& cause,
                           std::uint32_t count) {
  Scene::QpNotes& notes = scene_.notes(qp.name());
  notes.last_error = cause.empty() ? what : what + ": " + cause.front();
  notes.errors += count;
}

void Incidents::request_failed(const Qp& qp, const Incident& incident) {
  Kept kept{.reader = qp.owner(),
            .operation = operation_name(incident.request.opcode),
            .number = qp.number(),
            .status = incident.status,
            .cause = failure_cause(scene_, qp, incident.reason, incident.request),
            .tone_if_unseen = Tone::explanation};
  if (incident.status == Status::retries_exceeded && has_left(scene_, qp.record().destination)) {
    kept.tone_if_unseen = Tone::note;
  }
  const auto stall = stalls_.extract(qp.name());
  if (stall && incident.status == Status::rnr_retries_exceeded) {
    kept.cause.push_back(
        say("the request had waited {}", {scene_.core().now() - stall.mapped().since}));
  }
  const std::string what = say("{} completed with {}", {kept.operation, kept.status});
  note_error(qp, what, kept.cause, 1);
  scene_.notes(qp.name()).failure = what;
  scene_.notes(qp.name()).refusal.clear();
  kept.cause.push_back(consequence(qp, qp.state()));
  completes(qp, qp.record().send_cq, std::move(kept), id_of(qp, incident.request));
}

void Incidents::troubled(const Qp& qp, const Incident& incident) {
  const RequestFacts& request = incident.request;
  const std::string_view operation = operation_name(request.opcode);
  const std::optional<Qp> target = target_of(scene_, qp, request);
  Lines cause = srd_cause(scene_, qp, incident.reason, request);
  const bool not_ready =
      incident.status == Status::rnr_retries_exceeded || incident.reason.is<reasons::NoReceive>();
  if (incident.status == Status::success) {
    const Explanation stall{
        say("{} on {} is stalled, {}",
            {operation, qp.number(),
             not_ready ? "since the receiver is not ready (RNR)" : "without an answer"}),
        cause};
    note_error(qp, say("{} was stalled", {operation}), cause, 0);
    journal_.tell(qp.owner(), Tone::explanation, stall, incident.count);
    if (not_ready && target && target->owner() != qp.owner()) {
      journal_.tell(target->owner(), Tone::explanation, stall, incident.count);
    }
    return;
  }
  note_error(qp, say("{} completed with {}", {operation, incident.status}), cause, incident.count);
  cause.push_back(consequence(qp, qp.state()));
  Kept kept{qp.owner(), operation, qp.number(), incident.status, cause, Tone::explanation};
  // Libraries that read the CQ by other means send again after an RNR, and outlive their peers.
  const bool handled = !qp.adapter().state().cq(qp.record().send_cq).polls_are_heard.load();
  if (!handled || !(not_ready || has_left(scene_, request.destination))) {
    return completes(qp, qp.record().send_cq, std::move(kept), std::nullopt);
  }
  tell(kept, Tone::note, std::nullopt);
  if (!not_ready || !target) return;
  const Instant due = scene_.core().now() + 2 * patience;
  const Explanation lasting{
      say("{} on {} completed with {}", {operation, qp.number(), incident.status}), cause};
  backlogs_.try_emplace(target->name(),
                        Backlog{receives_of(*target).consumed, qp.owner(), lasting, due});
  look_again_by(due);
}

/// After an error, its explanation has covered the flushes. After a disconnection, only a request
/// that is posted afterwards is a mistake.
void Incidents::request_flushed(const Qp& qp, const Incident& incident, bool by_program) {
  const Scene::QpNotes& notes = std::as_const(scene_).notes(qp.name());
  if (!notes.failure.empty() || kept_.contains(qp.name())) return;
  Kept kept{.reader = qp.owner(),
            .operation = operation_name(incident.request.opcode),
            .number = qp.number(),
            .status = Status::flushed,
            .cause = {"the QP " + condition_of(scene_, qp)},
            .tone_if_unseen = Tone::note};
  if (!by_program && notes.moved_to_error) return tell(kept, Tone::note, std::nullopt);
  if (!qp.adapter().check_alive()) kept.cause = {qp.adapter().name() + " has failed"};
  if (std::ranges::any_of(qp.core().handles, &adapter::Object::has_outlived_adapter)) {
    kept.cause = {qp.adapter().name() + " has been removed, which flushes every request"};
  } else {
    kept.cause.emplace_back("a QP in ERR flushes every request: only RESET makes it usable again");
  }
  completes(qp, qp.record().send_cq, std::move(kept), id_of(qp, incident.request));
}

void Incidents::posted_early(const Qp& qp, const Incident& incident) {
  journal_.tell(
      qp.owner(), Tone::explanation,
      {say("{} was posted to {} in state {}",
           {operation_name(incident.request.opcode), qp.number(), qp.state()}),
       {"a QP sends only in RTS, so the request goes nowhere, although the post succeeded",
        "take the QP through INIT and RTR to RTS with ibv_modify_qp first"}},
      incident.count);
}

void Incidents::responder_failed(const Qp& qp, const Incident& incident) {
  const std::optional<Qp> sender = scene_.peer_of(qp);
  Lines cause = refusal_cause(scene_, qp, sender, incident.reason, incident.request);
  if (sender) scene_.notes(sender->name()).refusal = cause;
  const std::string_view operation = operation_name(incident.request.opcode);
  const bool by_completion = incident.status != Status::success;
  const std::string what =
      by_completion
          ? say("receive completed with {}", {incident.status})
          : say("refused its peer's {}, with {}",
                {operation, event_name(transport::responder_verdict(incident.reason).event)});
  note_error(qp, what, cause, 1);
  if (qp.type() != QpType::srd)
    scene_.notes(qp.name()).failure = by_completion ? what : "it " + what;
  if (sender) cause.push_back(say("the {} came from {}", {operation, scene_.who(*sender)}));
  cause.push_back(consequence(qp, QpState::error));
  if (!by_completion) {
    return journal_.tell(qp.owner(), Tone::explanation,
                         {say("{} {}", {qp.number(), what}), std::move(cause)});
  }
  completes(
      qp, qp.record().receive_cq,
      {qp.owner(), "receive", qp.number(), incident.status, std::move(cause), Tone::explanation},
      std::nullopt);
}

void Incidents::completes(const Qp& qp, adapter::Cqn cq, Kept kept,
                          std::optional<std::uint64_t> id) {
  if (cq == adapter::Cqn{} || !qp.adapter().state().cq(cq).polls_are_heard.load()) {
    return tell(kept, Tone::explanation, id);
  }
  // The same comes again if the CQ was busy.
  const auto former = kept_.find(qp.name());
  if (former != kept_.end() && former->second.status != kept.status) release(qp.name());
  kept.due = scene_.core().now() + patience;
  look_again_by(kept.due);
  kept_.insert_or_assign(qp.name(), std::move(kept));
  qp.record().explanation_waits.store(true);
}

void Incidents::tell(const Kept& kept, Tone tone, std::optional<std::uint64_t> id) {
  journal_.tell(
      kept.reader, tone,
      {say("{}{} on {} completed with {}",
           {kept.operation, id ? say(" (wr_id {})", {*id}) : "", kept.number, kept.status}),
       kept.cause});
}

void Incidents::polled(const control::ErrorCompletion& completion) {
  const QpName name{completion.adapter, completion.qp};
  auto found = kept_.extract(name);
  if (const auto qp = scene_.find(name)) qp->record().explanation_waits.store(false);
  if (!found) return;
  Kept& kept = found.mapped();
  if (const auto status = static_cast<Status>(completion.status); status != kept.status) {
    // It has found a flush in one CQ before the cause in the other.
    kept.cause.insert(kept.cause.begin(), say("the first error on that QP: {} completed with {}",
                                              {kept.operation, kept.status}));
    kept.operation = "request";
    kept.status = status;
  }
  tell(kept, Tone::explanation, completion.id);
}

void Incidents::release(QpName qp) {
  const auto found = kept_.extract(qp);
  if (!found) return;
  if (const auto live = scene_.find(qp)) live->record().explanation_waits.store(false);
  tell(found.mapped(), found.mapped().tone_if_unseen, std::nullopt);
}

void Incidents::release_all_of(ProcessId process) {
  for (auto at = kept_.begin(); at != kept_.end();) {
    const auto& [name, kept] = *at++;
    if (kept.reader == process) release(name);
  }
}

void Incidents::dropped(const std::optional<Qp>& sender, const Incident& incident) {
  const Reason& reason = incident.reason;
  const std::optional<Qp> recipient =
      reason.is<reasons::NoSuchQp>() ? std::nullopt : scene_.find(incident.recipient);
  const ProcessId from = sender ? sender->owner() : ProcessId::none;
  const ProcessId to = recipient ? recipient->owner() : ProcessId::none;
  if (scene_.program(from) == nullptr && scene_.program(to) == nullptr) return;
  if (sender && is_reliable(sender->type())) {
    if (!reason.is<reasons::OutOfSequence>() || !recipient || !psns_differ(*sender, *recipient)) {
      return waits(*sender);
    }
    const Lines cause = silence_cause(scene_, *sender);
    note_error(*sender, "packets were discarded", cause, incident.count);
    return journal_.tell(from, Tone::explanation,
                         {say("the packets of {} are discarded", {sender->number()}), cause});
  }

  const RequestFacts& request = incident.request;
  const bool connected = sender && is_connected(sender->type());
  const Qpn target = recipient   ? recipient->number()
                     : connected ? sender->record().destination
                                 : request.destination;
  Lines cause;
  if (recipient) {
    cause = refusal_cause(scene_, *recipient, sender, reason, request);
  } else if (const auto there = scene_.find(target);
             there &&
             (reason.is<reasons::PeerNotReady>() || reason.is<reasons::PeerOnOtherPort>())) {
    cause = refusal_cause(scene_, *there, sender, reason, request);
  } else if (reason.is<reasons::NoSuchQp>()) {
    cause = absence_cause(scene_, target);
  } else if (sender) {
    cause = address_cause(scene_, sender->adapter(),
                          connected ? sender->record().path().address : request.address, reason,
                          target);
  }
  if (reason.is<reasons::Injected>()) cause = injected_cause(scene_, reason);
  if (cause.empty()) cause = {describe(reason)};
  const Qp& subject = sender ? *sender : *recipient;
  const std::string what = say("{} {} of {}", {subject.type(), operation_name(request.opcode),
                                               count_of(request.length, "byte")});
  const Explanation explanation{
      say("{}{} to {} was dropped",
          {what, sender ? say(" from {}", {sender->number()}) : "", target}),
      cause};
  for (const auto& end : {sender, recipient}) {
    if (end) note_error(*end, what + " was dropped", cause, incident.count);
  }

  // Correct programs lose datagrams too: to a peer that has left, to a group, and under load.
  bool ordinary = has_left(scene_, target) || (request.destination == multicast_qpn &&
                                               reason.is<reasons::NoReceive>() && from == to);
  if (recipient && reason.is<reasons::NoReceive>()) {
    if (const Receives receives = receives_of(*recipient); receives.consumed >= busy_receiver) {
      const Instant due = scene_.core().now() + 2 * patience;
      backlogs_.try_emplace(recipient->name(), Backlog{receives.consumed, from, explanation, due});
      look_again_by(due);
      ordinary = true;
    }
  }
  const Tone tone = ordinary ? Tone::note : Tone::explanation;
  // A receiver that the packet has put into ERR has been told of that.
  const bool broke = recipient && recipient->state() == QpState::error;
  if (scene_.program(from) != nullptr &&
      !(broke && from == to && !reason.is<reasons::PeerNotReady>())) {
    journal_.tell(from, tone, explanation, incident.count);
  }
  if (scene_.program(to) != nullptr && to != from && !broke && !(ordinary && sender)) {
    journal_.tell(to, tone, explanation, incident.count);
  }
}

void Incidents::overrun(const Incident& incident) {
  if (incident.qp.adapter >= scene_.core().adapters().size()) return;
  adapter::Adapter& adapter = scene_.core().adapters()[incident.qp.adapter];
  const adapter::Cqn cq{incident.cq};
  if (!adapter.cqs.contains(cq) || scene_.program(adapter.state().cq(cq).owner) == nullptr) return;
  Lines cause = overrun_cause(adapter, cq);
  const std::string what = cq_name(cq) + " overran";
  for (const auto& [index, core] : adapter.qps) {
    if (!core->completes_into(cq)) continue;
    const Qp qp(adapter, *core);
    note_error(qp, what, cause, 1);
    scene_.notes(qp.name()).failure = what;
  }
  cause.emplace_back("completions are lost, the CQ takes no more, and its QPs are now in ERR");
  journal_.tell(adapter.state().cq(cq).owner, Tone::explanation,
                {what + ", with IBV_EVENT_CQ_ERR", std::move(cause)});
}

void Incidents::waits(const Qp& qp) {
  const transport::RequesterState& state = qp.record().sending.state;
  if (!is_reliable(qp.type()) || state.timer == Timer::resume) return;
  const Instant now = scene_.core().now();
  const Stall fresh{state.unacknowledged_psn, now};
  Stall& stall = stalls_.try_emplace(qp.name(), fresh).first->second;
  if (stall.psn != fresh.psn) stall = fresh;
  // One wait for a receive may be long enough, and has to be told before it is over.
  if (state.timer == Timer::receiver_not_ready) check(qp.name(), stall, now);
  look_again_by(now + look_period);
}

std::optional<Instant> Incidents::stalled_since(const Qp& qp) const {
  const auto found = stalls_.find(qp.name());
  if (found == stalls_.end() || found->second.psn != qp.record().sending.state.unacknowledged_psn) {
    return std::nullopt;
  }
  return found->second.since;
}

bool Incidents::check(QpName name, Stall& stall, Instant now) {
  const std::optional<Qp> qp = scene_.find(name);
  if (!qp || (qp->state() != QpState::rts && qp->state() != QpState::sqd)) return false;
  const transport::RequesterState& state = qp->record().sending.state;
  if (state.unacknowledged_psn != stall.psn || state.unsent_psn == stall.psn) return false;
  if (stall.told || !is_long(scene_, *qp, stall.since, now)) return true;

  stall.told = true;
  const bool not_ready = state.timer == Timer::receiver_not_ready;
  Lines cause = not_ready ? not_ready_cause(scene_, *qp) : silence_cause(scene_, *qp);
  if (!not_ready && qp->record().path().timeout == 0) {
    cause.emplace_back("its timeout is 0, so it will wait for ever and never try again");
  }
  const Duration lost =
      std::max(now, not_ready && state.timer_started ? state.deadline : now) - stall.since;
  const std::string_view operation =
      operation_name(qp->oldest_request().value_or(RequestFacts{.opcode = Opcode::no_op}).opcode);
  journal_.tell(qp->owner(), Tone::explanation,
                {say("{} on {} is stalled for {} or more, {}",
                     {operation, qp->number(), lost,
                      not_ready ? "since the receiver is not ready (RNR)" : "without an answer"}),
                 cause});
  // The receiver may be the one that hangs, and is the one to mend.
  const auto peer = scene_.peer_of(*qp);
  if (not_ready && peer && peer->owner() != qp->owner()) {
    journal_.tell(
        peer->owner(), Tone::explanation,
        {say("{} stalls a {} from {} (RNR)", {peer->number(), operation, scene_.who(*qp)}), cause});
  }
  return true;
}

bool Incidents::check(QpName name, Backlog& backlog, Instant now) {
  if (now < backlog.due) return true;
  const std::optional<Qp> qp = scene_.find(name);
  if (!qp || qp->state() == QpState::error) return false;
  const Receives receives = receives_of(*qp);
  if (receives.waiting != 0) return false;
  backlog.due = now + 2 * patience;
  if (std::exchange(backlog.consumed, receives.consumed) != receives.consumed) return true;
  for (const ProcessId reader : std::set{backlog.sender, qp->owner()}) {
    if (scene_.program(reader) != nullptr)
      journal_.tell(reader, Tone::explanation, backlog.explanation);
  }
  return false;
}

Instant Incidents::step(Instant now) {
  if (now < next_look_) return next_look_;
  for (auto at = kept_.begin(); at != kept_.end();) {
    auto& [name, kept] = *at++;
    if (kept.due > now) continue;
    if (kept.status != Status::flushed) kept.tone_if_unseen = Tone::explanation;
    release(name);
  }
  for (auto at = stalls_.begin(); at != stalls_.end();) {
    at = check(at->first, at->second, now) ? std::next(at) : stalls_.erase(at);
  }
  for (auto at = backlogs_.begin(); at != backlogs_.end();) {
    at = check(at->first, at->second, now) ? std::next(at) : backlogs_.erase(at);
  }
  const bool idle = kept_.empty() && stalls_.empty() && backlogs_.empty();
  return next_look_ = idle ? never : now + look_period;
}

}  // namespace softhca::daemon
