#include "link/receiver.hpp"

#include "transport/srd/responder.hpp"
#include "transport/ud/responder.hpp"

namespace softhca::link {
namespace {

transport::RocePacket packet_of(const wire::Grh& grh) {
  constexpr std::size_t next_header = 6;
  constexpr std::byte udp{17};
  if (std::to_integer<unsigned>(grh.front()) >> 4 != 6) return transport::RocePacket::ipv4;
  return grh[next_header] == udp ? transport::RocePacket::ipv6 : transport::RocePacket::v1;
}

}  // namespace

bool is_alive(const Environment& environment, const QpRecord& qp, std::uint32_t identity) {
  if (qp.identity.load() != identity) return false;
  if (qp.owner == ProcessId::none || !environment.fabric().processes().may_have_ended(qp.owner)) {
    return true;
  }
  const memory::Space* space = environment.site().spaces.find(qp.owner);
  return space != nullptr && !space->process_gone();
}

bool Receiver::admit(const Source& source) {
  const Result<std::uint16_t> admitted =
      link::admit(view_.environment->fabric(), adapter, qp, source);
  if (admitted) {
    pkey_index_ = *admitted;
    if (source.adapter != nullptr) from_adapter_ = source.adapter->index;
  } else {
    qp.receiving.records.last_refusal = admitted.error();
  }
  return admitted.has_value();
}

Outcome Receiver::receive(const Burst& burst, transport::Origin origin, const wire::Grh* grh,
                          Answer& answer) {
  origin.pkey_index = pkey_index_;
  if (adapter.closed_network) {
    origin.adapter = from_adapter_;
    origin.lid = adapter.peers.name_of(qp.connection.parameters.domain, from_adapter_);
  }
  if (grh != nullptr && origin.ethernet) {
    origin.roce = packet_of(*grh);
    if (qp.allowances.load().has(adapter::Allowance::header_type_in_sl)) {
      origin.service_level = origin.roce == transport::RocePacket::ipv4 ? 2 : 0;
    }
  }
  // For a program whose posts of receives no hook has heard.
  if (std::atomic<bool>& flag = view_.cq.record->takes_receives;
      transport::traits(burst.opcode).consumes_receive && qp.receive_cq != adapter::Cqn{} &&
      !flag.load(std::memory_order_relaxed)) {
    flag.store(true);
  }
  transport::ResponderRecords& records = qp.receiving.records;
  const Outcome outcome =
      qp.connection.parameters.type == QpType::srd
          ? transport::srd::receive(qp.connection, qp.receiving.state, records, queue_, reach_,
                                    burst, origin, plan_, answer)
      : is_connected(qp.connection.parameters.type)
          ? responder().receive(records, queue_, burst, origin, plan_, answer)
          : transport::ud::receive(qp.connection, records, queue_, reach_, burst, origin, grh);
  if (adapter.closed_network && outcome == Outcome::accepted) {
    adapter.annex_of(qp).served.count(burst.opcode, burst.total_length);
  }
  return outcome == Outcome::failed ? Outcome::refused : outcome;
}

void Receiver::conclude(Outcome outcome, Answer::Kind nak) {
  if (outcome == Outcome::refused) {
    queues::count_refusal(adapter.port(qp.port()), qp.connection.parameters.type, refusal(), nak);
  } else if (outcome == Outcome::duplicate) {
    adapter.port(qp.port()).count(adapter::Count::rq_duplicate);
  }
  if (const transport::EventSet events = qp.connection.events.load(); events != 0) {
    if ((events & transport::flush_owed) != 0) flush();
    view_.environment->delegate(adapter, qp);
  }
}

}  // namespace softhca::link
