// Calls that libibverbs or the provider refuses by itself. They give no reason, so their checks are
// made again here.
#include "abi/uverbs/opcodes.hpp"
#include "diagnose/calls.hpp"
#include "diagnose/causes.hpp"

namespace softhca::daemon {
namespace {

using control::RefusedCall;
using Verb = RefusedCall::Verb;

/// No stock provider takes more, whatever the adapter.
constexpr std::uint32_t most_inline_bytes = 1024;

std::string_view verb_name(Verb verb) {
  switch (verb) {
    case Verb::post_send: return "ibv_post_send";
    case Verb::post_recv: return "ibv_post_recv";
    case Verb::post_srq_recv: return "ibv_post_srq_recv";
    case Verb::wr_complete: return "ibv_wr_complete";
    case Verb::create_qp: return "ibv_create_qp";
    case Verb::create_cq: return "ibv_create_cq";
    case Verb::resize_cq: return "ibv_resize_cq";
    case Verb::create_srq: return "ibv_create_srq";
    case Verb::create_ah: return "ibv_create_ah";
    case Verb::destroy_comp_channel: return "ibv_destroy_comp_channel";
  }
  return "a verb";
}

/// Some providers return the errno negated, or -1, or set none.
std::string outcome_of(int error) {
  if (error == 0) return "failed";
  if (error == -1) return "failed with -1";
  return say("failed with {}{}", {error < 0 ? "-" : "", error_name(error < 0 ? 0 - error : error)});
}

Lines too_many_segments(const RefusedCall& call, std::string_view field, std::uint32_t granted) {
  if (static_cast<std::uint32_t>(call.segments) <= granted) return {};
  return {say("num_sge is {}, and {} is {}", {call.segments, field, granted}),
          "ask for more when the queue is created, or split the request"};
}

Lines full_send_queue(const Scene& scene, const Qp& qp, std::uint32_t depth) {
  const std::uint32_t outstanding = qp.sends_outstanding();
  const std::uint32_t unsignaled = qp.unsignaled_run(depth);
  const std::uint32_t unread = completions_unread(qp.adapter(), qp.record().send_cq);
  Lines lines{
      say("the send queue is full: it holds {} (max_send_wr)", {count_of(depth, "request")}),
      say("the last {} were unsignaled, and {} has {} to be polled",
          {unsignaled, cq_name(qp.record().send_cq), count_of(unread, "completion")})};
  if (outstanding != 0 && qp.record().sending.state.timer == transport::Timer::receiver_not_ready) {
    append(lines, not_ready_cause(scene, qp));
  } else if (outstanding != 0 && qp.state() < QpState::rts) {
    lines.push_back(say("the QP is in {}, and sends only in RTS", {qp.state()}));
  } else if (unread == 0 && outstanding != 0) {
    lines.push_back(say("{} still under way: wait for a completion",
                        {outstanding == 1 ? "1 is" : say("{} are", {outstanding})}));
  } else if (unread == 0) {
    lines.push_back(
        say("only a polled completion frees entries: set IBV_SEND_SIGNALED on at least "
            "one request in {}",
            {depth}));
  } else {
    lines.emplace_back("only a polled completion frees entries: call ibv_poll_cq");
  }
  return lines;
}

Lines post_send_cause(const Scene& scene, const Qp& qp, const RefusedCall& call) {
  const QpCapacity& granted = call.capacity;
  const std::optional<Opcode> opcode = uverbs::opcode_of(call.opcode);
  const int error = std::abs(std::max(call.error, -INT32_MAX));
  if (Lines lines = too_many_segments(call, "the QP's max_send_sge", granted.send_segments);
      !lines.empty()) {
    return lines;
  }
  if (call.inlined && call.length > granted.inline_bytes) {
    return {say("it has IBV_SEND_INLINE and {}, and the QP's max_inline_data is {}",
                {count_of(call.length, "byte"), granted.inline_bytes}),
            "ask for more when the QP is created, or send from a region without the flag"};
  }
  if (!opcode) return {say("opcode {} is none that this adapter has", {call.opcode})};
  const bool never_sent = error == ENOMEM && qp.sends_outstanding() == 0 &&
                          qp.record().sending.state.oldest == 0 && granted.send_requests != 0;
  if (qp.state() == QpState::error && never_sent) {
    return {"the QP has come to ERR without passing RTS, and this provider takes no sends before",
            "take it through RESET, INIT and RTR to RTS with ibv_modify_qp first"};
  }
  if (qp.state() < QpState::rts && (error != ENOMEM || qp.sends_outstanding() == 0)) {
    return {say("the QP is in {}, and takes sends only from RTS on", {qp.state()}),
            "take it through INIT and RTR to RTS with ibv_modify_qp first"};
  }
  if (error == ENOMEM || error == ENOSPC ||
      (call.error == -1 && *opcode <= Opcode::fetch_and_add)) {
    return full_send_queue(scene, qp, granted.send_requests);
  }
  if (call.verb == Verb::wr_complete) {
    return {say("a request since ibv_wr_start is above max_send_sge {} or max_inline_data {}",
                {granted.send_segments, granted.inline_bytes})};
  }
  if (transport::is_atomic(*opcode) && call.remote_address % sizeof(std::uint64_t) != 0) {
    return refusal_cause(scene, qp, {}, reasons::MisalignedAtomic{call.remote_address}, {});
  }
  if (transport::is_atomic(*opcode) && call.length != sizeof(std::uint64_t)) {
    return failure_cause(scene, qp, reasons::BadMessageLength{call.length, 8}, {*opcode});
  }
  return {say("the provider of {} does not take {} with these fields and flags on {} QPs",
              {qp.adapter().name(), *opcode, qp.type()})};
}

Lines post_recv_cause(const Qp& qp, const RefusedCall& call) {
  if (qp.parameters().shared_receives) {
    return {"the QP takes its receives from an SRQ: post them with ibv_post_srq_recv"};
  }
  if (Lines lines =
          too_many_segments(call, "the QP's max_recv_sge", call.capacity.receive_segments);
      !lines.empty()) {
    return lines;
  }
  const Receives receives = receives_of(qp);
  if (qp.state() == QpState::reset && receives.waiting == 0) {
    return {"the QP is in RESET, and takes receives only from INIT on"};
  }
  const adapter::Cqn cq = qp.record().receive_cq;
  return {say("the receive queue is full: it holds {} (max_recv_wr)",
              {count_of(call.capacity.receive_requests, "receive")}),
          say("an entry is free once its completion has been polled; {} has {} to be polled",
              {cq_name(cq), count_of(completions_unread(qp.adapter(), cq), "completion")})};
}

Lines post_srq_cause(const adapter::SharedReceiveQueue& srq, const RefusedCall& call) {
  Lines lines = too_many_segments(call, "the SRQ's max_sge", srq.layout().segments);
  if (!lines.empty()) return lines;
  return {say("the SRQ is full: it holds {} (max_wr), and {} wait for a message",
              {count_of(srq.layout().requests - srq.layout().spare, "receive"),
               receives_of(srq.adapter(), srq.record()).waiting}),
          "an entry is free once its completion has been polled"};
}

struct Bound {
  std::string_view field;
  std::int64_t asked;
  std::uint32_t limit;
  std::string_view attribute;
};

Lines first_excess(std::initializer_list<Bound> bounds) {
  for (const Bound& bound : bounds) {
    if (bound.asked >= 0 && bound.asked <= bound.limit) continue;
    return {say("{} is {}, and the limit is {}", {bound.field, bound.asked, bound.limit}),
            say("ibv_query_device gives {}", {bound.attribute})};
  }
  return {};
}

Lines create_qp_cause(const adapter::Limits& limits, const QpCapacity& asked) {
  Lines lines =
      first_excess({{"max_send_wr", asked.send_requests, limits.qp_requests, "max_qp_wr"},
                    {"max_recv_wr", asked.receive_requests, limits.qp_requests, "max_qp_wr"},
                    {"max_send_sge", asked.send_segments, limits.segments, "max_sge"},
                    {"max_recv_sge", asked.receive_segments, limits.segments, "max_sge"}});
  const bool may_be_too_long = asked.send_requests * std::uint64_t{most_inline_bytes} >
                               std::uint64_t{limits.qp_requests} * limits.send_block;
  if (lines.empty() && asked.inline_bytes <= most_inline_bytes && limits.send_block != 0 &&
      may_be_too_long) {
    return {say("max_send_wr is {}, and a send queue has at most {} blocks of {} bytes",
                {asked.send_requests, limits.qp_requests, limits.send_block}),
            "a request takes several, the more for max_send_sge and max_inline_data: ask for less"};
  }
  if (!lines.empty() || asked.inline_bytes <= most_inline_bytes) return lines;
  return {say("max_inline_data is {}, and the limit is {} less the request's headers",
              {asked.inline_bytes, most_inline_bytes})};
}

Lines cq_size_cause(adapter::Adapter& adapter, const RefusedCall& call) {
  if (call.entries == 0) return {"cqe is 0, and must be at least 1"};
  Lines lines = first_excess({{"cqe", call.entries, adapter.limits().cq_entries, "max_cqe"}});
  const std::uint32_t unread =
      call.verb == Verb::resize_cq ? completions_unread(adapter, adapter::Cqn{call.object}) : 0;
  if (!lines.empty() || std::cmp_less_equal(unread, call.entries)) return lines;
  return {say("cqe is {}, and the CQ has {} to be polled",
              {call.entries, count_of(unread, "completion")})};
}

Lines create_ah_cause(const Scene& scene, adapter::Adapter& adapter, const Address& address) {
  if (!adapter.port(address.port)) {
    return {say("port_num is {}, and the ports of {} count from 1 to {}",
                {address.port, adapter.name(), adapter.ports().size()})};
  }
  const Result<> checked = adapter.check(address);
  if (!checked) return address_cause(scene, adapter, address, checked.error());
  if (!address.global) return {};
  return {say("the provider finds no MAC address for dgid {} from sgid_index {}",
              {address.global->destination, address.global->source_gid_index})};
}

Lines channel_cause(adapter::Adapter& adapter, adapter::ChannelId channel) {
  Lines users;
  for (const auto& [number, cq] : adapter.cqs) {
    if (cq->record().channel.load() == channel) users.push_back(cq_name(number));
  }
  std::ranges::sort(users);
  return {"the completion channel is still used by " + list_of(users),
          say("destroy {} first", {users.size() == 1 ? "that" : "those"})};
}

}  // namespace

Verdict explain_refusal(const Scene& scene, ProcessId caller, adapter::Adapter& adapter,
                        const RefusedCall& call) {
  const adapter::Limits& limits = adapter.limits();
  const std::optional<Qp> qp = scene.find({adapter.state().index, call.object});
  std::string arguments;
  Verdict verdict;
  Lines& cause = verdict.explanation.details;
  switch (call.verb) {
    case Verb::post_send:
    case Verb::wr_complete:
    case Verb::post_recv:
      arguments = say("({}, wr_id {})", {Qpn{call.object}, call.id});
      if (!qp) break;
      cause = call.verb == Verb::post_recv ? post_recv_cause(*qp, call)
                                           : post_send_cause(scene, *qp, call);
      break;
    case Verb::post_srq_recv:
      arguments = say("(SRQ {}, wr_id {})", {hex(call.object), call.id});
      if (const auto srq = adapter.srqs.find(Srqn{call.object}); srq != adapter.srqs.end()) {
        cause = post_srq_cause(*srq->second, call);
      }
      break;
    case Verb::create_qp:
      arguments = say("({})", {static_cast<QpType>(call.qp_type)});
      cause = create_qp_cause(limits, call.capacity);
      if (searches_inline_limit(scene, caller, limits, call.capacity)) {
        verdict.tone = Tone::note;
      }
      break;
    case Verb::create_cq:
    case Verb::resize_cq: cause = cq_size_cause(adapter, call); break;
    case Verb::create_srq:
      cause = first_excess(
          {{"max_wr", call.capacity.receive_requests, limits.srq_requests, "max_srq_wr"},
           {"max_sge", call.capacity.receive_segments, limits.srq_segments, "max_srq_sge"}});
      break;
    case Verb::create_ah: cause = create_ah_cause(scene, adapter, call.address); break;
    case Verb::destroy_comp_channel:
      cause = channel_cause(adapter, adapter::ChannelId{call.object});
      break;
  }
  if (cause.empty() && call.extensions != 0) {
    // There is no way to learn which extensions a provider has but to ask for them.
    verdict.tone = Tone::note;
    cause = {say("the provider of {} lacks one of the extensions {}",
                 {adapter.name(), hex(call.extensions)})};
  } else if (cause.empty()) {
    cause = {say(call.error == EOPNOTSUPP ? "the provider of {} does not have this verb"
                                          : "the provider of {} refused the arguments",
                 {adapter.name()})};
  }
  verdict.explanation.headline =
      say("{}{} {}", {verb_name(call.verb), arguments, outcome_of(call.error)});
  return verdict;
}

}  // namespace softhca::daemon
