// Prints scripts. An SGE reads OFFSET+LENGTH, with its key unless that allows everything.
#include "simulation/differential/describe.hpp"

#include <sstream>

#include "diagnose/reasons/names.hpp"

namespace softhca::differential {
namespace {

void print(std::ostream& out, const Sge& sge) {
  constexpr std::array<const char*, key_count> keys{
      "",           "(changing)", "(deregistered)", "(read only)", "(local only)",
      "(other PD)", "(unknown)",  "(window 1)",     "(window 2)",  "(stale window)"};
  out << ' ' << sge.offset << '+' << sge.length << keys[raw(sge.key)];
}

void print(std::ostream& out, const Request& request) {
  out << "\n      " << word_for(request.opcode);
  for (const Sge& sge : request.local) print(out, sge);
  out << ", remote";
  print(out, request.remote);
  if (request.opcode == Opcode::bind_window) {
    out << ", type " << +raw(request.window) << ", access " << raw(request.window_access);
  }
  out << (request.misdirected ? ", wrong Q_Key or XRC SRQ if any" : "")
      << (request.signaled ? "" : ", unsignaled") << (request.solicited ? ", solicited" : "")
      << (request.fenced ? ", fenced" : "");
}

void print(std::ostream& out, const Post& step) {
  constexpr std::array timings{"", " before the receives", " in SQD"};
  out << name_of_side(step.side) << " posts" << timings[raw(step.timing)];
  for (const Request& request : step.chain) print(out, request);
  for (const SgList& list : step.receives) {
    out << "\n      the peer's receive";
    for (const Sge& sge : list) print(out, sge);
  }
}

void print(std::ostream& out, const Connect& step) {
  constexpr std::array flaws{"", ", b stays in INIT", ", b stays in RTR", ", b expects another PSN",
                             ", b has another MTU"};
  out << (step.only_if_broken ? "if broken, connect" : "connect") << flaws[raw(step.flaw)]
      << ": access " << raw(step.access[0]) << " and " << raw(step.access[1]) << ", PSN "
      << step.psn.value() << ", retries " << +step.retry_count << ", RNR retries "
      << +step.rnr_retry_count << ", depths " << +step.initiator_depth << " and "
      << +step.responder_depth << (step.warm_up ? ", then a send each way" : "");
}

void print(std::ostream& out, const ModifyQp& step) {
  out << name_of_side(step.side) << " modifies its QP to ";
  if (step.state) out << word_for(*step.state);
  if (step.access) out << "access " << raw(*step.access);
}

void print(std::ostream& out, const ChangeMr& step) {
  out << name_of_side(step.side) << (step.replace ? " replaces" : " reregisters")
      << " its changing MR, with access " << raw(step.access);
}

void print(std::ostream& out, const Arm& step) {
  out << name_of_side(step.side) << " arms its CQs"
      << (step.notify == Notify::solicited ? " for solicited events" : "") << ", and any SRQ at "
      << step.srq_limit;
}

}  // namespace

std::string_view word_for(Opcode opcode) { return explain::name_of(opcode); }
std::string_view word_for(Status status) { return explain::name_of(status); }
std::string_view word_for(QpState state) { return explain::name_of(state); }

std::string_view word_for(EventType type) {
  switch (type) {
    case EventType::qp_fatal: return "QP fatal";
    case EventType::qp_invalid_request: return "invalid request";
    case EventType::qp_access_error: return "access error";
    case EventType::communication_established: return "communication established";
    case EventType::send_queue_drained: return "SQ drained";
    case EventType::srq_limit_reached: return "SRQ limit reached";
    case EventType::last_wqe_reached: return "last WQE reached";
    case EventType::port_active: return "port active";
    case EventType::port_error: return "port error";
    default: return "one that no script asks for";
  }
}

std::string text_of(const Model& model) {
  return model.name + " on " + std::string(explain::name_of(model.link_layer));
}

std::string text_of(const Script& script) {
  std::ostringstream out;
  out << explain::name_of(script.type) << ", MTU " << bytes_of(script.mtu) << ", MRs of "
      << script.mr_size() << " bytes in slots of " << script.slot_size()
      << (script.srq ? ", SRQ" : "") << (script.one_cq ? ", one CQ" : "")
      << (script.signal_all ? ", all signaled" : "") << (script.multicast ? ", multicast" : "");
  if (script.gid_index) out << ", GID index " << +*script.gid_index;
  return out.str();
}

std::string text_of(const Step& step) {
  std::ostringstream out;
  std::visit([&](const auto& kind) { print(out, kind); }, step);
  return out.str();
}

}  // namespace softhca::differential
