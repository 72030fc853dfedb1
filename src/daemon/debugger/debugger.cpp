#include "daemon/debugger/debugger.hpp"

#include "abi/control/lifetime.hpp"
#include "daemon/debugger/json_text.hpp"

namespace softhca::daemon {

using Topic = control::ExplainHeader::Topic;

Debugger::Debugger(engine::Core& core) : core_(core) { core_.witness = this; }
Debugger::~Debugger() { core_.witness = nullptr; }

void Debugger::attached(ProcessId process, int pid, const std::string& name) {
  journal_.add_reader(process, pid, name);
}

void Debugger::ended(ProcessId process) { journal_.remove_reader(process); }

void Debugger::report(const engine::Incident& /*incident*/) {}
void Debugger::waits(engine::QpName /*qp*/) {}

void Debugger::tell(ProcessId reader, Tone tone, std::string_view text) {
  journal_.tell(reader, tone, text);
}

Result<> Debugger::explain(control::Message& request, control::Message& reply) {
  const auto header = load_prefix<control::ExplainHeader>(request.body);
  const ByteView body =
      ByteView(request.body).subspan(std::min(sizeof header, request.body.size()));
  journal_.begin_call(header.process);
  if (header.topic == Topic::introduction) {
    journal_.set_output(
        header.process,
        request.descriptors.empty() ? UniqueFd() : std::move(request.descriptors[0]),
        load_prefix<control::Introduction>(body).quiet != 0);
  } else if (header.topic == Topic::message) {
    const auto message = load_prefix<control::MessageHeader>(body);
    tell(message.reader, static_cast<Tone>(message.tone),
         control::text_in(body).substr(std::min(sizeof message, body.size())));
  }
  control::append_text(reply.body, journal_.end_call());
  return {};
}

Result<> Debugger::inspect(const control::Inspection& inspection, control::Message& reply) {
  const std::string text = log_lines(journal_, inspection.after);
  SOFTHCA_LET(file, make_shared_file("softhca-inspection", text.size()));
  if (::pwrite(file.get(), text.data(), text.size(), 0) < 0) return refuse_with_errno();
  reply.descriptors.push_back(std::move(file));
  reply.body = to_bytes(control::DaemonIdentity{::getpid()});
  return {};
}

}  // namespace softhca::daemon
