#include "engine/tap/injector.hpp"

#include <charconv>

#include "adapter/qp_core.hpp"
#include "queues/faults.hpp"

namespace softhca::engine {
namespace {

using adapter::Adapter;
using fabric::FaultKind;
using fabric::FaultSpec;
using fabric::Rule;

std::string in_hex(std::uint32_t number) {
  std::array<char, 8> digits;
  return "0x" +
         std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), number, 16).ptr);
}

}  // namespace

tl::expected<FaultId, FaultError> Injector::add(std::string_view text) {
  std::vector<fabric::DeviceName> devices;
  for (const Adapter& adapter : core_.adapters()) {
    devices.push_back({adapter.name(), adapter.state().port_count});
  }
  const auto spec = fabric::parse_fault(text, devices);
  if (!spec) return tl::unexpected(spec.error());
  Rule* rule = free_rule();
  if (rule == nullptr) {
    return tl::unexpected(FaultError{
        0, "a fabric has at most " + std::to_string(fabric::max_faults) + " faults; clear one"});
  }

  const Instant now = core_.now();
  std::construct_at(rule);
  rule->taps = taps_of(*spec);
  rule->spec = *spec;
  rule->begins = now + spec->after;
  const bool ends = spec->lasts != Duration{} && spec->kind != FaultKind::down;
  rule->ends = ends ? rule->begins + spec->lasts : never;
  text.copy(rule->text.data(), fabric::max_fault_text);
  core_.roster().introduce_to(*rule);
  if (needs_objects_at_once(*spec) && !finds_objects(*rule)) {
    return tl::unexpected(FaultError{
        0, std::string("no ") + (spec->cq ? "CQ" : "QP outside RESET") +
               " matches now; with 'nth' it waits for a request, and with 'after' for a time"});
  }
  const FaultId id{++last_id_};
  rule->id.store(id);
  active_[id] = {rule, affects_objects(spec->kind) && spec->nth == 0 ? rule->begins : never};
  publish_taps();
  step(now);
  return id;
}

/// A slot that has never been used comes first, since an executor may still be reading the others.
Rule* Injector::free_rule() const {
  fabric::FaultTable& table = fabric::tap_state_of(core_.fabric()).faults;
  if (table.used.load() < table.rules.size()) return &table.rules[table.used++];
  for (std::size_t step = 0; step < table.rules.size(); ++step) {
    Rule& rule = table.rules[(last_id_ + step) % table.rules.size()];
    if (rule.id.load() == FaultId::none) return &rule;
  }
  return nullptr;
}

void Injector::publish_taps() {
  adapter::FabricState& state = core_.fabric().state();
  std::uint32_t taps = state.taps.load() & raw(fabric::Tap::capture);
  for (const auto& [id, fault] : active_) taps |= raw(fault.rule->taps | fabric::Tap::faults);
  if (state.taps.exchange(taps) != taps) ++state.topology;
}

std::vector<Fault> Injector::list() const {
  std::vector<Fault> faults;
  for (const auto& [id, fault] : active_) {
    faults.push_back({id, fault.rule->text.data(), fault.rule->matched, fault.rule->struck});
  }
  return faults;
}

bool Injector::clear(FaultId id) {
  auto fault = active_.extract(id);
  if (!fault) return false;
  bring_up(fault.mapped());
  fault.mapped().rule->id.store(FaultId::none);
  publish_taps();
  return true;
}

void Injector::clear_all() {
  while (!active_.empty()) clear(active_.begin()->first);
}

std::string_view Injector::text_of(FaultId id) const {
  const auto found = active_.find(id);
  return found != active_.end() ? found->second.rule->text.data() : "";
}

std::vector<Adapter*> Injector::adapters_in(fabric::Place place) const {
  std::vector<Adapter*> adapters;
  for (Adapter& adapter : core_.adapters()) {
    if (place.includes(queues::place_of(adapter.state(), place.port)) &&
        place.port <= adapter.state().port_count) {
      adapters.push_back(&adapter);
    }
  }
  return adapters;
}

Injector::Qps Injector::qps_of(const Rule& rule) const {
  const FaultSpec& spec = rule.spec;
  Qps qps;
  for (Adapter* adapter : adapters_in(spec.place)) {
    // In the order of their numbers, so that the events have an order too.
    for (const auto& [index, qp] : std::map(adapter->qps.begin(), adapter->qps.end())) {
      if (!is_special(qp->type()) && rule.aims_at(qp->record().owner) &&
          qp->record().connection.state.load() != QpState::reset &&
          spec.place.includes(queues::place_of(adapter->state(), qp->record().port())) &&
          spec.selects(raw(qp->number()), fabric::class_of(qp->type()))) {
        qps.emplace_back(adapter, qp);
      }
    }
  }
  return qps;
}

bool Injector::finds_objects(const Rule& rule) const {
  const FaultSpec& spec = rule.spec;
  if (!spec.cq) return !qps_of(rule).empty();
  return std::ranges::any_of(adapters_in(spec.place), [&](const Adapter* adapter) {
    return adapter->cqs.contains(adapter::Cqn{*spec.cq});
  });
}

Instant Injector::step(Instant now) {
  Instant deadline = never;
  for (auto& [id, fault] : active_) {
    if (fault.due <= now) act_on_time(fault, now);
    deadline = std::min(deadline, fault.due);
  }
  return deadline;
}

void Injector::act_on_time(Active& fault, Instant now) {
  Rule& rule = *fault.rule;
  fault.due = never;
  if (fault.ports_held.empty()) {
    ++rule.matched;
    ++rule.struck;
    return act(fault, rule.spec.place, qps_of(rule), now);
  }
  bring_up(fault);
  const Instant next = now + rule.spec.time / 2;
  if (rule.spec.kind == FaultKind::flap && rule.struck < rule.spec.count && next < rule.ends) {
    fault.due = next;
  }
}

void Injector::act_on(const link::Strike& strike, Instant now) {
  const auto fault = active_.find(strike.fault);
  if (fault == active_.end()) return;
  Adapter& adapter = core_.adapters()[strike.qp.adapter];
  Qps qps;
  const auto qp = adapter.qps.find(adapter.state().index_of_qp(strike.qp.identity));
  if (qp != adapter.qps.end()) qps.emplace_back(&adapter, qp->second);
  act(fault->second, queues::place_of(adapter.state(), strike.port), qps, now);
}

void Injector::act(Active& fault, fabric::Place place, const Qps& qps, Instant now) {
  const Rule& rule = *fault.rule;
  const FaultSpec& spec = rule.spec;
  switch (spec.kind) {
    case FaultKind::qp_error:
      for (const auto& [adapter, qp] : qps) break_qp(rule, *adapter, *qp);
      return;
    case FaultKind::cq_overrun:
      if (spec.cq) {
        for (Adapter* adapter : adapters_in(place)) overrun(rule, *adapter, adapter::Cqn{*spec.cq});
        return;
      }
      for (const auto& [adapter, qp] : qps) overrun(rule, *adapter, qp->record().send_cq);
      return;
    case FaultKind::fatal:
      for (Adapter* adapter : adapters_in(place)) {
        tell_users(*adapter, rule, adapter->name() + " has failed, with IBV_EVENT_DEVICE_FATAL");
        adapter->fail();
      }
      return;
    case FaultKind::flap: fault.due = std::min(now + spec.time / 2, rule.ends); break;
    default: fault.due = spec.lasts != Duration{} ? now + spec.lasts : never;
  }
  take_down(fault, place);
}

void Injector::break_qp(const Rule& rule, Adapter& adapter, adapter::QpCore& qp) {
  QpRecord& record = qp.record();
  if (record.connection.state.load() == QpState::error) return;
  tell(record.owner, rule,
       "QP " + in_hex(raw(qp.number())) + " of " + adapter.name() +
           " has entered IBV_QPS_ERR, with IBV_EVENT_QP_FATAL");
  record.receiving.records.failure = rule.reason();
  // Before the flush is asked for, which is what reports it.
  record.connection.raise(EventType::qp_fatal);
  qp.fail();
  core_.engine().delegate(adapter.state(), record);
}

void Injector::overrun(const Rule& rule, Adapter& adapter, adapter::Cqn cq) {
  if (!adapter.cqs.contains(cq)) return;
  adapter::CqRecord& record = adapter.state().cq(cq);
  if (record.overrun.exchange(true)) return;
  // If a writer has the lock, a few more entries get in.
  if (const adapter::CompletionRing locked{adapter.site(), adapter.state(), adapter.model().codec(),
                                           record}) {
    record.room = 0;
  }
  tell(record.owner, rule,
       "CQ " + in_hex(raw(cq)) + " of " + adapter.name() + " has overrun, with IBV_EVENT_CQ_ERR");
  adapter.report_overrun(cq);
}

void Injector::take_down(Active& fault, fabric::Place place) {
  for (Adapter* adapter : adapters_in(place)) {
    for (adapter::Port& port : adapter->ports()) {
      if (!place.includes(queues::place_of(adapter->state(), port.number()))) continue;
      fault.ports_held.push_back(&port);
      if (++holds_[&port] > 1) continue;
      tell_users(*adapter, *fault.rule,
                 "port " + std::to_string(port.number()) + " of " + adapter->name() +
                     " has gone down, with IBV_EVENT_PORT_ERR");
      port.set_up(false);
    }
  }
}

void Injector::bring_up(Active& fault) {
  for (adapter::Port* port : std::exchange(fault.ports_held, {})) {
    if (--holds_[port] == 0) port->set_up(true);
  }
}

std::string Injector::blame(const reasons::Injected& reason) const {
  const std::string_view spec = text_of(FaultId{reason.fault});
  return "injected by fault " + std::to_string(reason.fault) + " (" +
         (spec.empty() ? "since cleared" : std::string(spec)) + "), with --seed " +
         std::to_string(core_.fabric().state().seed);
}

void Injector::tell(ProcessId reader, const Rule& rule, const std::string& what) {
  core_.tell(reader, Tone::explanation, what + "\n" + blame(rule.reason()));
}

void Injector::tell_users(Adapter& adapter, const Rule& rule, const std::string& what) {
  std::set<ProcessId> users;
  for (const adapter::Context* context : adapter.contexts) {
    if (!context->privileged()) users.insert(context->owner());
  }
  // The log has it even if nobody is there.
  if (users.empty()) users.insert(ProcessId::none);
  for (const ProcessId user : users) tell(user, rule, what);
}

}  // namespace softhca::engine
