#include "queues/environment.hpp"

#include "model/catalog.hpp"

namespace softhca::queues {
namespace {

constexpr Duration throttle_period = std::chrono::milliseconds(250);

std::uint64_t key_of(const Incident& incident) {
  std::uint64_t key = raw(incident.kind) + 1U;
  incident.reason.visit([&]<class Kind>(const Kind& /*reason*/) {
    key = key << 8 | reasons::index_in<Kind>(reasons::All{});
  });
  if (const auto stale = incident.reason.as<reasons::StaleKey>()) {
    return key << 40 | raw(stale->key);
  }
  const QpName& qp = incident.qp.identity != 0 ? incident.qp : incident.recipient;
  return (key << 8 | qp.adapter) << 32 | qp.identity;
}

}  // namespace

RequestFacts facts_of(const transport::SendWqe& wqe, QpType type) {
  RequestFacts facts{.opcode = wqe.opcode, .length = wqe.sges.length, .id = wqe.id};
  if (wqe.malformed) return facts;
  const transport::OpcodeTraits& kind = transport::traits(wqe.opcode);
  if (type == QpType::srd || (type == QpType::ud && kind.sends)) {
    facts.destination = wqe.target.datagram.qp;
    facts.address = wqe.target.datagram.address;
  }
  if (is_acknowledged(type) ? kind.writes || kind.fetches : type == QpType::uc && kind.writes) {
    facts.remote_address = wqe.remote_address;
    facts.rkey = wqe.rkey;
  }
  return facts;
}

RequestFacts facts_of(const transport::Burst& burst) {
  if (transport::traits(burst.opcode).sends || !burst.first) {
    return {.opcode = burst.opcode, .length = burst.payload.length};
  }
  return {.opcode = burst.opcode,
          .length = burst.total_length,
          .remote_address = burst.address,
          .rkey = burst.rkey};
}

std::uint32_t IncidentThrottle::pass(const Incident& incident, Instant now) {
  const std::uint64_t key = key_of(incident);
  Slot& slot = slots_[key % slots_.size()];
  if (slot.key.exchange(key) != key) {
    slot.held_back = 0;
  } else if (now < slot.closed_until.load()) {
    ++slot.held_back;
    return 0;
  }
  slot.closed_until = now + throttle_period;
  return slot.held_back.exchange(0) + 1;
}

[[gnu::cold, gnu::noinline]] void Environment::report_sparingly(Incident incident) const {
  incident.count = throttle_.pass(incident, surroundings_.now());
  if (incident.count != 0) surroundings_.report(incident);
}

Environment::Environment(const adapter::Site& site, Surroundings& surroundings,
                         const Tuning& tuning)
    : site_(site),
      surroundings_(surroundings),
      tuning_(tuning),
      state_(site.fabric.state()),
      leases_(state_.commons.leases[ProcessTable::slot_of(site.locker.self)]) {
  for (const AdapterState& adapter : site.fabric.adapters()) {
    codecs_.push_back(&model_of(adapter).codec());
  }
}

const adapter::Device& Environment::model_of(const AdapterState& adapter) {
  return model::get(adapter.model);
}

[[gnu::cold, gnu::noinline]] void Environment::delegate(AdapterState& adapter,
                                                        const QpRecord& qp) const {
  site_.attend(adapter, qp);
  surroundings_.wake_owner();
}

[[gnu::noinline]] void Environment::announce(AdapterState& adapter, adapter::CqRecord& cq,
                                             adapter::CqNews news) const {
  const auto number = static_cast<std::uint32_t>(&cq - adapter.cqs.data());
  if (news == adapter::CqNews::event) {
    surroundings_.signal(cq.channel.load());
  } else if (news != adapter::CqNews::none) {
    if (news == adapter::CqNews::overrun) {
      surroundings_.report({.kind = Incident::Kind::overrun, .qp = {adapter.index}, .cq = number});
    }
    adapter.cqs_to_attend.add(number);
    site_.attend(adapter);
    surroundings_.wake_owner();
  }
}

}  // namespace softhca::queues
