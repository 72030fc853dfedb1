// The daemon as a debugger: it hears of all that goes wrong, and tells the program that suffers it.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "diagnose/hangs.hpp"
#include "diagnose/run_logs.hpp"

namespace softhca::daemon {

class Debugger final : private engine::Witness {
 public:
  explicit Debugger(engine::Core& core);
  Debugger(const Debugger&) = delete;
  Debugger& operator=(const Debugger&) = delete;
  ~Debugger();

  /// Before any program comes.
  void watch(ucma::Device& cm);

  void attached(ProcessId process, int pid, const std::string& name, const std::string& host);
  /// The program will ask for the words next, with the command.
  void refused(ProcessId process, const Reason& reason);
  /// Before its objects go.
  void ended(ProcessId process);
  Instant step(Instant now) {
    scene_.follow_addresses();
    return std::min(incidents_.step(now), hangs_.step(now));
  }

  Result<> explain(control::Message& request, control::Message& reply);
  Result<> inspect(const control::Inspection& inspection, control::Message& reply);
  /// Adds the process's objects, and what it waits for, to its entry in `status`.
  void report_on(ProcessId process, nlohmann::ordered_json& entry) const;

 private:
  void report(const engine::Incident& incident) override { report(incident, false); }
  void tell(ProcessId reader, Tone tone, std::string_view text) override {
    journal_.tell(reader, tone, text);
  }
  void waits(QpName qp) override;
  void struck(const link::StruckPacket& packet, Instant when) override {
    run_logs_.add(packet, when);
  }

  void report(const engine::Incident& incident, bool by_program);
  void introduce(ProcessId process, const control::Introduction& introduction,
                 std::vector<UniqueFd>& descriptors);
  void publish(ProcessId process, const control::FindingHeader& header, std::string_view text);
  void destroyed(const adapter::Object& object, const adapter::EventsDelivered& delivered);
  void hear(const control::ExplainHeader& header, ByteView body, control::Message& request);

  // reports.cpp
  [[nodiscard]] std::string log_lines(std::uint64_t after) const;
  [[nodiscard]] std::vector<control::TrafficRow> traffic() const;

  Scene scene_;
  Journal journal_;
  RunLogs run_logs_{scene_};
  SourceLines source_lines_;
  Incidents incidents_{scene_, journal_};
  Hangs hangs_{scene_, journal_, incidents_};
  const ucma::Device* cm_ = nullptr;
};

}  // namespace softhca::daemon
