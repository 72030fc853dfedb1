#include "engine/incident.hpp"

#include "engine/queues.hpp"

namespace softhca::engine {
namespace {

constexpr Duration throttle_period = std::chrono::milliseconds(250);

std::uint64_t key_of(const Incident& incident) {
  std::uint64_t key = raw(incident.kind) + 1U;
  incident.reason.visit([&]<class Kind>(const Kind& /*reason*/) {
    key = key << 8 | reasons::index_in<Kind>(reasons::All{});
  });
  if (const auto stale = incident.reason.as<reasons::StaleKey>())
    return key << 40 | raw(stale->key);
  const QpName& qp = incident.qp.identity != 0 ? incident.qp : incident.recipient;
  return (key << 8 | qp.adapter) << 32 | qp.identity;
}

}  // namespace

RequestFacts facts_of(const transport::SendRequest& request, QpType type) {
  RequestFacts facts{.opcode = request.opcode, .length = request.segments.length, .id = request.id};
  if (request.malformed) return facts;
  const transport::OpcodeTraits& kind = transport::traits(request.opcode);
  if (type == QpType::ud && kind.sends) {
    facts.destination = request.target.datagram.qp;
    facts.address = request.target.datagram.address;
  } else if (is_reliable(type) ? kind.writes || kind.fetches : type == QpType::uc && kind.writes) {
    facts.remote_address = request.remote_address;
    facts.rkey = request.rkey;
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

[[gnu::cold, gnu::noinline]] void Engine::report_sparingly(Incident incident) const {
  incident.count = throttle_.pass(incident, surroundings_.now());
  if (incident.count != 0) surroundings_.report(incident);
}

[[gnu::cold, gnu::noinline]] void Engine::report_drop(AdapterState& adapter, QpRecord& sender,
                                                      QpName recipient,
                                                      const Reason& reason) const {
  const transport::Parameters& parameters = sender.connection.parameters;
  // A reliable QP sends it again, and its timer brings the matter to the fabric's owner.
  const bool timed = reason.is<reasons::NoReceive>() || sender.path().timeout != 0;
  if (is_special(parameters.type) || (is_reliable(parameters.type) && timed)) return;
  report_sparingly({.kind = Incident::Kind::dropped,
                    .qp = name_of(adapter, sender),
                    .reason = reason,
                    .request = SendSide(*this, adapter, sender).facts_at(sender.sending.state.next),
                    .recipient = recipient});
}

RequestFacts SendSide::facts_at(std::uint32_t index) {
  transport::SendRequest request;
  return fetch(index, request) ? facts_of(request, qp_.connection.parameters.type) : RequestFacts{};
}

[[gnu::cold, gnu::noinline]] void SendSide::report_failure(
    const transport::Completion& completion) {
  Incident incident{.qp = name_of(adapter_, qp_), .status = completion.status};
  if (completion.status != Status::flushed) {
    incident.kind = Incident::Kind::request_failed;
    incident.reason = qp_.sending.state.last_failure;
    incident.request = facts_at(completion.index);
    engine_.surroundings().report(incident);
  } else if (completion.length != 0) {
    // An empty request is how a program finds the end of a flush.
    incident.kind = Incident::Kind::request_flushed;
    incident.request = {completion.opcode, completion.length, completion.id};
    engine_.report_sparingly(incident);
  }
}

[[gnu::cold, gnu::noinline]] void SendSide::posted_early(const transport::SendRequest& request) {
  engine_.report_sparingly({.kind = Incident::Kind::posted_early,
                            .qp = name_of(adapter_, qp_),
                            .request = facts_of(request, qp_.connection.parameters.type)});
}

[[gnu::cold, gnu::noinline]] void ReceiveSide::failed(const transport::Burst& burst,
                                                      const Reason& reason, Status status) {
  engine_.surroundings().report({.kind = Incident::Kind::responder_failed,
                                 .qp = name_of(adapter_, qp_),
                                 .reason = reason,
                                 .status = status,
                                 .request = facts_of(burst)});
}

}  // namespace softhca::engine
