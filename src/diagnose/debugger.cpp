#include "diagnose/debugger.hpp"

#include "abi/control/lifetime.hpp"
#include "abi/control/replies.hpp"
#include "adapter/queue_pair.hpp"
#include "base/packing.hpp"
#include "diagnose/calls.hpp"

namespace softhca::daemon {
namespace {

using Topic = control::ExplainHeader::Topic;

}  // namespace

Debugger::Debugger(engine::Core& core) : scene_(core) {
  core.witness = this;
  journal_.on_entry = [this](ProcessId reader, const Journal::Entry& entry) {
    run_logs_.add(reader, entry);
  };
  for (adapter::Adapter& adapter : core.adapters()) {
    adapter.on_destroy = [this](const auto& object, const auto& events) {
      destroyed(object, events);
    };
    adapter.before_modify = [this, &adapter](const adapter::QpCore& core_of_qp,
                                             const QpChange& asked) {
      if (asked.state == QpState::reset) scene_.resetting(Qp(adapter, core_of_qp));
    };
    adapter.on_modify = [this, &adapter](const adapter::QpCore& modified, const QpChange& asked) {
      const Qp qp(adapter, modified);
      if (asked.state == QpState::reset) incidents_.release(qp.name());
      scene_.modified(qp, asked);
      scene_.core().roster().modified(qp.owner(), adapter.state(), qp.number(), asked);
      run_logs_.note_state(qp, qp.state());
    };
  }
}

Debugger::~Debugger() {
  scene_.core().witness = nullptr;
  for (adapter::Adapter& adapter : scene_.core().adapters()) {
    adapter.on_destroy = nullptr;
    adapter.before_modify = adapter.on_modify = nullptr;
  }
}

void Debugger::watch(ucma::Device& cm) {
  cm_ = &cm;
  cm.on_destroy = [this](const ucma::Context& id) { hangs_.destroyed(id); };
  cm.on_disconnect = [this](const cm::Id& id) {
    if (id.connection == nullptr) return;
    if (const auto qp = scene_.find(id.connection->local_qp); qp && qp->state() == QpState::error) {
      scene_.notes(qp->name()).disconnected = true;
    }
  };
}

void Debugger::attached(ProcessId process, int pid, const std::string& name,
                        const std::string& host) {
  scene_.attached(process, pid, name, host);
  scene_.core().roster().add(process, pid, name, host);
  journal_.add_reader(process, pid, name, host);
}

void Debugger::refused(ProcessId process, const Reason& reason) {
  if (Scene::Program* program = scene_.program(process)) program->refusal = reason;
}

void Debugger::ended(ProcessId process) {
  incidents_.release_all_of(process);
  run_logs_.close(process);
  scene_.core().roster().remove(process);
  scene_.ended(process);
  journal_.remove_reader(process);
}

void Debugger::waits(QpName qp) {
  if (const auto found = scene_.find(qp)) incidents_.waits(*found);
}

void Debugger::destroyed(const adapter::Object& object, const adapter::EventsDelivered& delivered) {
  if (object.kind() == ObjectKind::queue_pair) {
    const Qp qp(object.adapter(), static_cast<const adapter::QueuePair&>(object).core());
    incidents_.release(qp.name());
    run_logs_.destroyed(qp);
  }
  hangs_.destroyed(object, delivered);
  scene_.destroyed(object);
}

void Debugger::report(const engine::Incident& incident, bool by_program) {
  if (const auto qp = scene_.find(incident.qp)) {
    // A responder reports before it changes its state.
    const bool fails = incident.kind == engine::Incident::Kind::responder_failed;
    run_logs_.note_state(*qp, fails ? QpState::error : qp->state());
  }
  incidents_.report(incident, by_program);
}

void Debugger::introduce(ProcessId process, const control::Introduction& introduction,
                         std::vector<UniqueFd>& descriptors) {
  scene_.program(process)->waits = introduction.waits;
  if (introduction.has_run_log != 0 && !descriptors.empty()) {
    run_logs_.open(process, std::move(descriptors.back()), introduction.run,
                   introduction.traced != 0);
    descriptors.pop_back();
  }
  journal_.set_output(process, descriptors.empty() ? UniqueFd() : std::move(descriptors[0]),
                      introduction.quiet != 0);
}

void Debugger::publish(ProcessId process, const control::FindingHeader& header,
                       std::string_view text) {
  if (header.check >= check_names.size()) return;
  const bool fails = header.fails != 0;
  FindingText report(static_cast<Check>(header.check), fails, text, scene_.program(process)->pid,
                     source_lines_);
  Tone tone = fails ? Tone::finding : Tone::explanation;
  if (report.is_suppressed_by(run_logs_.suppressions_of(process))) {
    run_logs_.count_suppressed(process);
    report.explanation.headline.insert(0, "suppressed: ");
    tone = Tone::note;
  }
  journal_.tell(process, tone, std::move(report.explanation), 1, std::move(report.finding));
}

void Debugger::hear(const control::ExplainHeader& header, ByteView body,
                    control::Message& request) {
  Scene::Program* program = scene_.program(header.process);
  if (program == nullptr) return;
  auto& adapters = scene_.core().adapters();
  const auto tell_caller = [&](Verdict verdict) {
    journal_.tell(header.process, verdict.tone, std::move(verdict.explanation));
  };
  switch (header.topic) {
    case Topic::introduction:
      return introduce(header.process, load_prefix<control::Introduction>(body),
                       request.descriptors);
    case Topic::finding:
      return publish(header.process, load_prefix<control::FindingHeader>(body),
                     control::text_in(bytes_after<control::FindingHeader>(body)));
    case Topic::incident: return report(load_prefix<engine::Incident>(body), true);
    case Topic::error_completion:
      return incidents_.polled(load_prefix<control::ErrorCompletion>(body));
    case Topic::message: {
      const auto message = load_prefix<control::MessageHeader>(body);
      return tell(message.reader, static_cast<Tone>(message.tone),
                  control::text_in(bytes_after<control::MessageHeader>(body)));
    }
    case Topic::failed_verb:
    case Topic::failed_cm_call: {
      auto [reason, index] = load_prefix<control::FailedCommand>(body);
      const Reason own = std::exchange(program->refusal, {});
      if (reason.is<reasons::SystemError>() && !own.is<reasons::None>() &&
          own.error_number() == reason.error_number()) {
        reason = own;
      }
      const ByteView written = bytes_after<control::FailedCommand>(body);
      if (header.topic == Topic::failed_cm_call) {
        return tell_caller(explain_cm_call(scene_, *cm_, header.process, written, reason));
      }
      if (index >= adapters.size()) return;
      return tell_caller(explain_verb(scene_, header.process, adapters[index], written, reason));
    }
    case Topic::cm_event:
      return tell_caller(explain_cm_event(scene_, *cm_, load_prefix<rdma_ucm_event_resp>(body)));
    case Topic::refused_call: {
      const auto call = load_prefix<control::RefusedCall>(body);
      if (call.adapter >= adapters.size()) return;
      return tell_caller(explain_refusal(scene_, header.process, adapters[call.adapter], call));
    }
  }
}

Result<> Debugger::explain(control::Message& request, control::Message& reply) {
  const auto header = load_prefix<control::ExplainHeader>(request.body);
  journal_.begin_call(header.process);
  hear(header, bytes_after<control::ExplainHeader>(request.body), request);
  control::append_text(reply.body, journal_.end_call());
  return {};
}

Result<> Debugger::inspect(const control::Inspection& inspection, control::Message& reply) {
  using Subject = control::Inspection::Subject;
  std::string text;
  std::vector<control::TrafficRow> rows;
  if (inspection.subject == Subject::log) {
    text = log_lines(inspection.after);
  } else if (inspection.subject == Subject::run_logs) {
    run_logs_.sum_up_all();
    text = std::to_string(scene_.core().fabric().state().seed);
  } else {
    rows = traffic();
  }
  const ByteView contents =
      rows.empty() ? std::as_bytes(std::span(text)) : std::as_bytes(std::span(rows));
  return control::reply_with_file(reply, contents);
}

}  // namespace softhca::daemon
