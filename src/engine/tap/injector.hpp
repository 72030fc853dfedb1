// The owner's side of faults: it adds and clears them, and carries out those of objects, ports and
// devices.
#pragma once

#include "engine/core.hpp"
#include "link/tap/notices.hpp"

namespace softhca::engine {

class Injector {
 public:
  explicit Injector(Core& core) : core_(core) {}

  /// All of it or nothing. What is due at once has happened on return.
  tl::expected<FaultId, FaultError> add(std::string_view text);
  /// Oldest first.
  [[nodiscard]] std::vector<Fault> list() const;
  /// Brings up the ports that it holds down. False if there is no such fault.
  bool clear(FaultId id);
  void clear_all();
  /// Empty if it has been cleared.
  [[nodiscard]] std::string_view text_of(FaultId id) const;

  /// The last line of an explanation: which fault, and under which seed.
  [[nodiscard]] std::string blame(const reasons::Injected& reason) const;

  void act_on(const link::Strike& strike, Instant now);
  /// Returns when to call it again.
  Instant step(Instant now);

 private:
  struct Active {
    fabric::Rule* rule;
    /// When it next takes ports down or brings them up, or strikes its objects.
    Instant due = never;
    std::vector<adapter::Port*> ports_held;
  };
  using Qps = std::vector<std::pair<adapter::Adapter*, adapter::QpCore*>>;

  fabric::Rule* free_rule() const;
  void publish_taps();
  [[nodiscard]] std::vector<adapter::Adapter*> adapters_in(fabric::Place place) const;
  [[nodiscard]] Qps qps_of(const fabric::Rule& rule) const;
  [[nodiscard]] bool finds_objects(const fabric::Rule& rule) const;

  void act_on_time(Active& fault, Instant now);
  void act(Active& fault, fabric::Place place, const Qps& qps, Instant now);
  void break_qp(const fabric::Rule& rule, adapter::Adapter& adapter, adapter::QpCore& qp);
  void overrun(const fabric::Rule& rule, adapter::Adapter& adapter, adapter::Cqn cq);
  void take_down(Active& fault, fabric::Place place);
  void bring_up(Active& fault);
  void tell(ProcessId reader, const fabric::Rule& rule, const std::string& what);
  void tell_users(adapter::Adapter& adapter, const fabric::Rule& rule, const std::string& what);

  Core& core_;
  std::map<FaultId, Active> active_;
  /// How many faults hold each port down.
  std::map<adapter::Port*, unsigned> holds_;
  std::uint32_t last_id_ = 0;
};

}  // namespace softhca::engine
