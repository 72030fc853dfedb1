#include "engine/tap/roster.hpp"

#include <fcntl.h>

#include "fabric/tap_state.hpp"

namespace softhca::engine {
namespace {

constexpr std::size_t most_kinds = 4096;

/// 0 if it has none, or has gone.
int parent_of(int pid) {
  std::array<char, 512> text{};
  const UniqueFd file = open_file(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY);
  ::syscall(SYS_read, file.get(), text.data(), text.size() - 1);
  // As in "PID (NAME) S PARENT".
  const char* end_of_name = std::strrchr(text.data(), ')');
  return end_of_name != nullptr && std::strlen(end_of_name) > 4 ? std::atoi(end_of_name + 4) : 0;
}

/// The id that a user has may be that of a shell, or of a `run` that stays as the parent.
bool descends_from(int pid, int ancestor) {
  constexpr int deepest = 256;
  for (int depth = 0; pid != ancestor && pid != 0 && depth < deepest; ++depth) pid = parent_of(pid);
  return pid == ancestor;
}

}  // namespace

void Roster::add(ProcessId process, int pid, const std::string& name, const std::string& host) {
  Chance kind;
  for (const char letter : host + "/" + name) kind = kind.about(static_cast<unsigned char>(letter));
  Program& program = programs_[process] = {pid, name, kind.next()};
  const auto ended = ended_.find(program.kind);
  program.label = kind.about(ended != ended_.end() ? ended->second : 0).next();
  if (!is_tapped(fabric_, fabric::Tap::faults)) return;
  for (fabric::Rule& rule : fabric::tap_state_of(fabric_).faults.in_use()) {
    introduce(process, program, rule);
  }
}

void Roster::remove(ProcessId process) {
  const auto program = programs_.extract(process);
  if (!program) return;
  if (ended_.size() == most_kinds) ended_.clear();
  ++ended_[program.mapped().kind];
}

void Roster::introduce(ProcessId process, const Program& program, fabric::Rule& rule) const {
  fabric::tap_state_of(fabric_).faults.flows.label_of(process) = program.label;
  const fabric::FaultSpec& spec = rule.spec;
  fabric::Rule::Process& known = rule.processes[ProcessTable::slot_of(process)];
  const bool meant = spec.pid != 0 ? descends_from(program.pid, spec.pid)
                                   : program.name == spec.process_name.data();
  known.calls.store(0);
  known.meant.store(meant ? process : ProcessId::none);
}

void Roster::introduce_to(fabric::Rule& rule) const {
  for (const auto& [process, program] : programs_) introduce(process, program, rule);
}

void Roster::modified(ProcessId owner, const adapter::AdapterState& adapter, Qpn qp,
                      const QpChange& change) {
  const auto program = programs_.find(owner);
  if (program == programs_.end() || !is_tapped(fabric_, fabric::Tap::faults)) return;
  fabric::Flows& flows = fabric::tap_state_of(fabric_).faults.flows;
  if (change.state == QpState::init) {
    flows.add(adapter.index, raw(qp),
              Chance(program->second.label).about(++program->second.qps).next());
  }
  fabric::Flows::Qp* flow = flows.find(adapter.index, raw(qp));
  if (flow == nullptr) return;
  if (change.send_psn) flow->first_sent_psn = change.send_psn->value();
  if (change.receive_psn) flow->first_received_psn = change.receive_psn->value();
}

}  // namespace softhca::engine
