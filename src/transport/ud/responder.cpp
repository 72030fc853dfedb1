#include "transport/ud/responder.hpp"

namespace softhca::transport::ud {
namespace {

std::uint32_t payload_offset(const Parameters& parameters) {
  return parameters.type == QpType::raw_packet ? 0 : wire::grh_size;
}

/// In order: state, Q_Key, packet length, receive, its length and its keys.
Result<> check(const Connection& connection, ReceiveQueue& queue, memory::Reach& reach,
               const Burst& burst, Plan& plan) {
  const Parameters& parameters = connection.parameters;
  const std::uint32_t offset = payload_offset(parameters);
  const std::uint32_t length = burst.payload.length;
  SOFTHCA_TRY(check_state(connection));
  if (parameters.type != QpType::raw_packet && parameters.type != QpType::smi &&
      burst.qkey != parameters.qkey) {
    return refuse(reasons::QkeyMismatch{burst.qkey, parameters.qkey});
  }
  if (length > parameters.mtu) return refuse(reasons::MtuMismatch{burst.mtu, parameters.mtu});
  SOFTHCA_TRY(find_receive(queue, burst, plan));
  // Anybody can send to a management QP, so nothing that they send may break it.
  if (is_special(parameters.type) && offset + length > plan.receive.sges.length) {
    return refuse(reasons::BadMessageLength{length, plan.receive.sges.length});
  }
  return check_scatter(parameters, plan.receive, reach, offset, length, plan.memory);
}

}  // namespace

[[gnu::flatten]] Outcome receive(Connection& connection, ResponderRecords& records,
                                 ReceiveQueue& queue, memory::Reach& reach, const Burst& burst,
                                 const Origin& origin, const wire::Grh* grh) {
  const Parameters& parameters = connection.parameters;
  Plan plan;
  plan.has_receive = false;
  const auto place = [&]() -> Result<> {
    SOFTHCA_TRY(check(connection, queue, reach, burst, plan));
    const ByteView header = grh != nullptr ? ByteView(*grh) : ByteView();
    const auto header_size = static_cast<std::uint32_t>(header.size());
    Extents room;
    SOFTHCA_TRY(check_scatter(parameters, plan.receive, reach, 0, header_size, room));
    const Cqe cqe = cqe_of(burst, plan, origin, payload_offset(parameters) + burst.payload.length);
    // Even one SGE may lead to two places, by an indirect key.
    const bool adjacent =
        header.empty() || (plan.receive.sges.count == 1 && burst.payload.length != 0 &&
                           room[0].region == plan.memory[0].region &&
                           room[0].address + header_size == plan.memory[0].address);
    if (adjacent && queue.deliver(plan.memory[0], header, burst.payload, cqe)) return {};
    SOFTHCA_TRY(scatter(plan.memory, burst.payload));
    const memory::Extent source = memory::extent_of(header.data(), header_size);
    SOFTHCA_TRY(scatter(room, memory::payload_of(source)));
    queue.complete(cqe);
    return {};
  };
  if (const Result<> placed = place(); !placed) {
    return refuse_burst(connection, records, queue, burst, plan, placed.error());
  }
  return Outcome::accepted;
}

}  // namespace softhca::transport::ud
