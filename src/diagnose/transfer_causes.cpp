// Why requests fail or are refused.
#include "diagnose/causes.hpp"
#include "engine/tap/tap_keeper.hpp"
#include "transport/verdict.hpp"

namespace softhca::daemon {
namespace {

using namespace reasons;

std::string mtu_of(const Scene& scene, const Qp& qp) {
  std::string text = say("{} has path_mtu {}", {scene.who(qp), qp.parameters().mtu});
  const auto asked = scene.notes(qp.name()).asked_mtu;
  if (!asked) return text;
  return say("{}: it asked for {}, more than its port's active_mtu", {text, bytes_of(*asked)});
}

Lines mtu_cause(const Scene& scene, const Qp& qp, const std::optional<Qp>& other,
                std::uint32_t theirs) {
  return {say("the path MTUs differ: {} at the sender of the data, and {} at its receiver",
              {theirs, qp.parameters().mtu}),
          other ? mtu_of(scene, *other) + "; " + mtu_of(scene, qp) : mtu_of(scene, qp),
          "so only messages above the smaller one fail: give both QPs the same path_mtu"};
}

Lines no_receive_cause(const Scene& scene, const Qp& qp, const RequestFacts& request) {
  const Receives receives = receives_of(qp);
  const bool shared = qp.parameters().shared_receives;
  Lines lines{say("{} had no receive posted{}", {scene.who(qp), shared ? " in its SRQ" : ""})};
  if (qp.type() != QpType::xrc_target) {
    lines[0] += say(": {} posted, {} consumed", {receives.consumed, receives.consumed});
  }
  if (const std::uint32_t discarded = scene.notes(qp.name()).discarded_receives) {
    lines[0] =
        say("{} had no receive posted: its move to RESET discarded {}; since then {} posted, {} "
            "consumed",
            {scene.who(qp), count_of(discarded, "receive"), receives.consumed, receives.consumed});
  }
  if (receives.waiting != 0) lines.push_back(say("it has posted {} since", {receives.waiting}));
  if (request.opcode == Opcode::write_with_immediate) {
    lines.emplace_back("an RDMA write with immediate consumes a receive, as a send does");
  }
  if (const std::uint32_t unread = completions_unread(qp.adapter(), qp.record().receive_cq)) {
    lines.push_back(say("it has yet to poll {}", {count_of(unread, "completion")}));
  }
  lines.push_back(
      say("call {} before the peer sends", {shared ? "ibv_post_srq_recv" : "ibv_post_recv"}));
  return lines;
}

Lines too_small_cause(const Scene& scene, const Qp& qp, ReceiveTooSmall sizes) {
  Lines lines{say("the receive at {} has {}, and the message needs {}",
                  {scene.who(qp), count_of(sizes.posted, "byte"), sizes.needed})};
  if (is_datagram(qp.type()) && qp.type() != QpType::srd) {
    lines.push_back(say("a UD receive needs 40 bytes for the GRH before the {} of payload",
                        {sizes.needed - wire::grh_size}));
  } else {
    lines.emplace_back("post receives that hold the largest message");
  }
  return lines;
}

Lines disabled_cause(const Scene& scene, const Qp& qp, const std::optional<Qp>& sender,
                     OperationDisabled refused) {
  const transport::Parameters& parameters = qp.parameters();
  Lines lines;
  if (!allows(parameters.access, refused.needed)) {
    lines = {say("{} lacks {} in its qp_access_flags", {scene.who(qp), refused.needed}),
             say("it has {}; the region needs the flag, and so does the QP, from ibv_modify_qp",
                 {parameters.access})};
  }
  if (parameters.responder_depth == 0 && !allows(Access::remote_write, refused.needed)) {
    lines.push_back(
        say("{} has max_dest_rd_atomic 0, which turns reads and atomics off", {scene.who(qp)}));
    const std::string theirs =
        sender ? say(", which is {}", {sender->parameters().initiator_depth}) : "";
    lines.push_back(
        say("make it at least 1, and no less than the sender's max_rd_atomic{}", {theirs}));
    lines.emplace_back("with rdma_cm, these are responder_resources and initiator_depth");
  }
  return lines;
}

std::string unreachable_memory(const Scene& scene, const Qp& qp, std::uint64_t address) {
  return say(
      "{} has unmapped or protected the registered memory at {}, or its file was cut short: "
      "deregister it first",
      {scene.who(qp.owner()), hex(address)});
}

std::string timeout_text(const Qp& qp) {
  const std::uint8_t timeout = qp.record().path().timeout;
  return say("timeout {} is {} a try, and retry_cnt is {}",
             {timeout, transport::acknowledgement_timeout(timeout), qp.parameters().retry_count});
}

Lines length_cause(const Qp& qp, BadMessageLength sizes, const RequestFacts& request) {
  if (transport::is_atomic(request.opcode)) {
    return {say("its gather list has {}, and an atomic's must have exactly 8",
                {count_of(sizes.length, "byte")})};
  }
  if (sizes.length < sizes.limit) {
    return {say("a frame of {} is shorter than its header of {}",
                {count_of(sizes.length, "byte"), sizes.limit})};
  }
  return {say(is_connected(qp.type())
                  ? "the message has {} bytes, and max_msg_sz of the port is {}"
                  : "the message has {} bytes, and a datagram is one packet of at most the MTU, {}",
              {sizes.length, sizes.limit})};
}

Lines opcode_cause(const Qp& qp, Opcode opcode) {
  return {say("{} QPs do not have {}", {qp.type(), opcode}),
          is_reliable(qp.type())    ? "this adapter does not carry it out"
          : qp.type() == QpType::uc ? "they have sends and RDMA writes; reads and atomics need RC"
                                    : "they have only sends; RDMA needs a connected QP"};
}

}  // namespace

std::string condition_of(const Scene& scene, const Qp& qp) {
  const Scene::QpNotes& notes = scene.notes(qp.name());
  if (qp.state() != QpState::error) return say("is in {}", {qp.state()});
  if (!notes.failure.empty()) return "is in ERR since its first error: " + notes.failure;
  if (!notes.moved_to_error) return "is in ERR";
  return say("is in ERR: its program {} {}",
             {notes.disconnected ? "called rdma_disconnect" : "moved it there with ibv_modify_qp",
              scene.ago(*notes.moved_to_error)});
}

Lines injected_cause(const Scene& scene, const Reason& reason) {
  const auto injected = reason.as<Injected>();
  return injected ? Lines{scene.core().taps().injector().blame(*injected)} : Lines{};
}

Lines refusal_cause(const Scene& scene, const Qp& responder, const std::optional<Qp>& sender,
                    const Reason& reason, const RequestFacts& request) {
  if (reason.is<Injected>()) return injected_cause(scene, reason);
  const std::string who = scene.who(responder);
  if (const auto key = reason.as<KeyRefused>()) {
    Lines lines = key_cause(scene, responder, *key);
    if (key->use == KeyUse::receive) lines.push_back("the receive was posted at " + who);
    return lines;
  }
  if (const auto sizes = reason.as<ReceiveTooSmall>())
    return too_small_cause(scene, responder, *sizes);
  if (const auto refused = reason.as<OperationDisabled>()) {
    return disabled_cause(scene, responder, sender, *refused);
  }
  if (reason.is<NoReceive>()) return no_receive_cause(scene, responder, request);
  if (const auto mtus = reason.as<MtuMismatch>()) {
    if (is_connected(responder.type())) return mtu_cause(scene, responder, sender, mtus->theirs);
    return {say("it has {} bytes, and the MTU of {} is {}", {request.length, who, mtus->ours})};
  }
  if (const auto memory = reason.as<MemoryUnreachable>()) {
    return {unreachable_memory(scene, responder, memory->address)};
  }
  if (const auto atomic = reason.as<MisalignedAtomic>()) {
    return {say("remote_addr {} is not aligned: an atomic's address must be a multiple of 8",
                {hex(atomic->address)})};
  }
  if (const auto keys = reason.as<QkeyMismatch>()) {
    return {say("it carries Q_Key {}, and {} has qkey {}",
                {hex(raw(keys->sent)), who, hex(raw(keys->expected))}),
            "wr.ud.remote_qkey must be the receiver's qkey; with its top bit set, the sender's own "
            "is sent"};
  }
  if (const auto keys = reason.as<PkeyMismatch>()) {
    return {say("it carries P_Key {}, and {} has P_Key {}, at pkey_index {}",
                {hex(raw(keys->sent)), who, hex(raw(keys->expected)),
                 responder.record().path().pkey_index}),
            "both need a pkey_index of the same partition, and one a full membership"};
  }
  if (reason.is<PeerNotReady>()) {
    Lines lines{say("{} {}", {who, condition_of(scene, responder)})};
    if (responder.state() < QpState::rtr) {
      lines.emplace_back("a QP receives from RTR on: let the peer say when it has got there");
    }
    return lines;
  }
  if (const auto ports = reason.as<PeerOnOtherPort>()) {
    return {say("the address leads to port {}, and {} is on {}",
                {ports->arrived, who, port_name(responder.adapter(), ports->expected)})};
  }
  if (reason.is<WrongSender>() && sender) {
    if (Lines lines = way_back_cause(scene, *sender, responder); !lines.empty()) return lines;
  }
  if (const auto types = reason.as<ServiceMismatch>()) {
    return {say("the sender is {}, and {} is {}", {a_qp_of(types->sender), who, types->receiver})};
  }
  return {say("{} refused it: {}", {who, describe(reason)})};
}

Lines not_ready_cause(const Scene& scene, const Qp& qp) {
  const auto peer = scene.peer_of(qp);
  const RequestFacts request = qp.oldest_request().value_or(RequestFacts{});
  Lines lines = peer ? no_receive_cause(scene, *peer, request)
                     : Lines{say("its peer, {}, had no receive posted", {qp.record().destination})};
  const std::uint8_t timer =
      peer ? peer->parameters().min_rnr_timer : qp.record().sending.rc.rnr_timer;
  const std::uint8_t retries = qp.parameters().rnr_retry_count;
  lines.insert(lines.begin() + 1,
               say("each retry waits {}, for the peer's min_rnr_timer {}; rnr_retry is {}{}",
                   {transport::rnr_delay(timer), timer, retries,
                    retries == transport::rc::retry_for_ever ? ", which means for ever" : ""}));
  return lines;
}

Lines failure_cause(const Scene& scene, const Qp& qp, const Reason& reason,
                    const RequestFacts& request) {
  if (reason.is<Injected>()) return injected_cause(scene, reason);
  if (const auto key = reason.as<KeyRefused>()) return key_cause(scene, qp, *key);
  if (const auto memory = reason.as<MemoryUnreachable>()) {
    return {unreachable_memory(scene, qp, memory->address)};
  }
  if (const auto sizes = reason.as<BadMessageLength>()) return length_cause(qp, *sizes, request);
  if (const auto wrong = reason.as<OpcodeNotAllowed>()) return opcode_cause(qp, wrong->opcode);
  if (const auto mtus = reason.as<MtuMismatch>()) {
    return mtu_cause(scene, qp, scene.peer_of(qp), mtus->theirs);
  }
  if (const auto above = reason.as<AboveLimit>()) {
    if (above->what == Quantity::initiator_depth) return {"the QP's max_rd_atomic is 0"};
    return {
        say("{} reads and atomics were under way, by max_rd_atomic {}, and the peer's "
            "max_dest_rd_atomic is {}",
            {above->asked, qp.parameters().initiator_depth, above->limit})};
  }
  if (reason.is<NoRoute>()) {
    return address_cause(scene, qp.adapter(), request.address, reason, request.destination);
  }
  if (reason.is<RnrRetriesExceeded>()) return not_ready_cause(scene, qp);
  if (reason.is<RetriesExceeded>()) {
    Lines lines = silence_cause(scene, qp);
    lines.push_back("no try was answered: " + timeout_text(qp));
    return lines;
  }
  if (reason.is<MalformedEntry>()) {
    const transport::OpcodeTraits& kind = transport::traits(request.opcode);
    if (!is_reliable(qp.type()) && !transport::allowed_on(qp.type(), request.opcode)) {
      return opcode_cause(qp, request.opcode);
    }
    Lines lines{describe(reason), say("check its opcode and flags, and that num_sge is at most {}",
                                      {qp.core().query().capacity.send_segments})};
    if (kind.fetches) {
      lines.emplace_back(
          "a read or an atomic takes neither IBV_SEND_INLINE nor, on some adapters, an empty "
          "gather entry");
    } else if (is_datagram(qp.type())) {
      lines.emplace_back("its address handle must still exist, in the QP's protection domain");
    }
    return lines;
  }
  const auto refused = reason.as<RefusedByPeer>();
  if (!refused) return {describe(reason)};
  // A DC target does not fail, and so has reported nothing.
  if (const auto peer = is_dc(qp.type()) ? scene.peer_of(qp) : std::nullopt) {
    return refusal_cause(scene, *peer, qp, qp.record().sending.last_drop, request);
  }
  if (const Lines& known = scene.notes(qp.name()).refusal; !known.empty()) return known;
  const std::string target = say(
      "rkey {} and {} at {}",
      {hex(raw(request.rkey)), count_of(request.length, "byte"), hex(raw(request.remote_address))});
  switch (refused->status) {
    case Status::remote_access_error:
      return {
          "the peer refused " + target,
          "its region has gone, or lacks the range or the access flag, or its memory is unmapped"};
    case Status::remote_invalid_request:
      return {"the peer's QP lacks the access flag or the read depth, or its receive is too small"};
    default: return {"the peer could not use the receive that it had posted"};
  }
}

Lines overrun_cause(adapter::Adapter& adapter, adapter::Cqn cq) {
  Lines feeders;
  std::uint64_t total = 0;
  const auto add = [&](std::uint32_t depth, std::string_view queue, const Word& name) {
    feeders.push_back(say("the {} of {} ({})", {queue, name, depth}));
    total += depth;
  };
  std::set<Srqn> shared;
  for (const auto& [index, core] : adapter.qps) {
    const adapter::QpRecord& record = core->record();
    if (!core->completes_into(cq)) continue;
    const QpCapacity capacity = core->query().capacity;
    if (record.send_cq == cq) add(capacity.send_requests, "send queue", core->number());
    if (record.receive_cq != cq) continue;
    if (record.connection.parameters.shared_receives) {
      shared.insert(record.srq);
    } else {
      add(capacity.receive_requests, "receive queue", core->number());
    }
  }
  for (const auto& [number, srq] : adapter.srqs) {
    if (shared.contains(number) || (srq->xrc() && srq->record().cq == cq)) {
      add(srq->layout().requests, "receives", "SRQ " + hex(raw(number)));
    }
  }
  std::ranges::sort(feeders);
  const std::uint32_t capacity = adapter.state().cq(cq).capacity;
  return {say("it holds {}, and the queues that feed it hold {}",
              {count_of(capacity, "completion"), count_of(total, "request")}),
          "it serves " + list_of(feeders),
          total > capacity ? say("create it with cqe {} or more, or poll it sooner", {total})
                           : "poll its completions before their requests are posted anew"};
}

}  // namespace softhca::daemon
