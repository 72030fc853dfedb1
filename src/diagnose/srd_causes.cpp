#include "diagnose/srd_causes.hpp"

#include "diagnose/causes.hpp"
#include "fabric/routing.hpp"

namespace softhca::daemon {
namespace {

adapter::Route route_of(const Scene& scene, const Qp& qp, const RequestFacts& request,
                        Reason& why) {
  if (!qp.adapter().check(request.address)) return {};
  return fabric::resolve(scene.core().fabric(), qp.adapter().state(), {request.address},
                         request.destination, why);
}

Lines no_response_cause(const Scene& scene, const Qp& qp, const Reason& reason,
                        const RequestFacts& request) {
  Reason why;
  Lines lines = route_of(scene, qp, request, why).reachable
                    ? injected_cause(scene, qp.record().sending.last_drop)
                    : address_cause(scene, qp.adapter(), request.address, why, request.destination);
  lines.push_back(describe(reason) + "; the adapter gives a request up after 5 s of silence");
  return lines;
}

Lines unknown_peer_cause(const Scene& scene, const Qp& qp, const Qp& target) {
  return {say("the PD of {} has no address handle for the sender's GID, {}",
              {scene.who(target), qp.adapter().ports().front().gids().front().gid}),
          "SRD reads and writes need one at both ends: call ibv_create_ah there first"};
}

}  // namespace

std::optional<Qp> target_of(const Scene& scene, const Qp& qp, const RequestFacts& request) {
  Reason why;
  const adapter::Route route = route_of(scene, qp, request, why);
  return route.reachable ? scene.find({route.to_adapter, raw(request.destination)}) : std::nullopt;
}

Lines srd_cause(const Scene& scene, const Qp& qp, const Reason& reason,
                const RequestFacts& request) {
  using namespace reasons;
  if (reason.is<NoResponse>()) return no_response_cause(scene, qp, reason, request);
  if (reason.is<MalformedEntry>()) {
    return {describe(reason), "its address handle must still exist, in the QP's protection domain"};
  }
  if (const auto sizes = reason.as<BadMessageLength>()) {
    return {say(transport::traits(request.opcode).sends
                    ? "the message has {} bytes, and a send is one packet of at most max_msg_sz, {}"
                    : "the message has {} bytes, and max_rdma_size is {}",
                {sizes->length, sizes->limit})};
  }
  const auto key = reason.as<KeyRefused>();
  const auto memory = reason.as<MemoryUnreachable>();
  if ((key && key->use == KeyUse::request) || (memory && memory->use == KeyUse::request) ||
      reason.is<Injected>() || reason.is<RefusedByPeer>() || reason.is<BadResponse>()) {
    return failure_cause(scene, qp, reason, request);
  }

  const std::optional<Qp> target = target_of(scene, qp, request);
  if (!target || reason.is<NoSuchQp>()) return absence_cause(scene, request.destination);
  if (reason.is<UnknownPeer>()) return unknown_peer_cause(scene, qp, *target);
  if (!reason.is<RnrRetriesExceeded>() && !reason.is<NoReceive>()) {
    return refusal_cause(scene, *target, qp, reason, request);
  }
  Lines lines = refusal_cause(scene, *target, qp, NoReceive{}, request);
  const std::uint8_t retries = qp.parameters().rnr_retry_count;
  lines.insert(
      lines.begin() + 1,
      say("the sender's rnr_retry is {}{}",
          {retries, retries == transport::rc::retry_for_ever ? ", which means for ever" : ""}));
  return lines;
}

}  // namespace softhca::daemon
