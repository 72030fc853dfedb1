// Between a QP's context and its attributes. A transition reads the fields that it requires, and
// those others that its command names.
#include "adapter/qp_transitions.hpp"
#include "model/mlx5/devx/commands.hpp"

namespace softhca::model::mlx5::devx {
namespace {

namespace bit = adapter::attribute;

struct Step {
  Command command;
  /// Empty for any.
  std::optional<QpState> from;
  QpState to;
};

constexpr std::array steps{Step{Command::reset_to_init, QpState::reset, QpState::init},
                           Step{Command::init_to_init, QpState::init, QpState::init},
                           Step{Command::init_to_rtr, QpState::init, QpState::rtr},
                           Step{Command::rtr_to_rts, QpState::rtr, QpState::rts},
                           Step{Command::rts_to_rts, QpState::rts, QpState::rts},
                           Step{Command::sqe_to_rts, QpState::sqe, QpState::rts},
                           Step{Command::sqd_to_rts, QpState::sqd, QpState::rts},
                           Step{Command::to_error, {}, QpState::error},
                           Step{Command::to_reset, {}, QpState::reset}};

const Step* step_of(Fields command) {
  return std::ranges::find(steps, command.get<Command>(head::opcode), &Step::command);
}

/// By the bits of `qpc::options`. The others are for features that the adapter does not show.
constexpr std::array<std::uint32_t, 17> optional_attributes{bit::alternate_path,
                                                            bit::access,
                                                            bit::access,
                                                            bit::access,
                                                            bit::pkey_index,
                                                            bit::qkey,
                                                            bit::min_rnr_timer,
                                                            bit::address,
                                                            bit::initiator_depth,
                                                            bit::responder_depth,
                                                            bit::migration,
                                                            0,
                                                            bit::retry_count,
                                                            bit::rnr_retry_count,
                                                            bit::timeout,
                                                            0,
                                                            bit::port};
/// By the same bits, from 1 on.
constexpr std::array optional_access{Access::remote_read, Access::remote_atomic,
                                     Access::remote_write};

/// By the firmware's numbers.
constexpr std::array states{QpState::reset, QpState::init, QpState::rtr,  QpState::rts,
                            QpState::sqe,   QpState::sqd,  QpState::error};
constexpr std::array migration_states{MigrationState::armed, MigrationState::rearm,
                                      MigrationState{3}, MigrationState::migrated};

template <class Value, std::size_t Size>
std::size_t number_of(const std::array<Value, Size>& table, Value value) {
  return std::ranges::find(table, value) - table.begin();
}

Path path_in(Fields path, PortNumber usual_port, bool ethernet) {
  const auto given_port = path.get<PortNumber>(ads::port);
  Address address{
      .port = given_port != 0 ? given_port : usual_port,
      .service_level = path.get<std::uint8_t>(ethernet ? ads::priority : ads::service_level)};
  if (!ethernet) {
    address.lid = path.get<Lid>(ads::lid);
    address.source_path_bits = path.get<std::uint8_t>(ads::path_bits);
  }
  if (ethernet || path.is(ads::has_grh)) {
    const std::uint32_t traffic_class =
        ethernet && path.is(ads::dscp) ? path.get(ads::dscp) << 2 : path.get(ads::traffic_class);
    address.global = {load_prefix<Gid>(path.bytes(ads::gid.at)), path.get(ads::flow_label),
                      path.get<std::uint8_t>(ads::gid_index),
                      path.get<std::uint8_t>(ads::hop_limit),
                      static_cast<std::uint8_t>(traffic_class)};
  }
  return {address, path.get<std::uint16_t>(ads::pkey_index), path.get<std::uint8_t>(ads::timeout)};
}

void describe_path(const Path& path, bool ethernet, const Answer& fields) {
  const Address& address = path.address;
  const GlobalRoute route = address.global.value_or(GlobalRoute{});
  fields.set(ads::pkey_index, path.pkey_index)
      .set(ads::has_grh, address.global && !ethernet)
      .set(ads::path_bits, address.source_path_bits)
      .set(ads::lid, address.lid)
      .set(ads::timeout, path.timeout)
      .set(ads::gid_index, route.source_gid_index)
      .set(ads::hop_limit, route.hop_limit)
      .set(ads::traffic_class, route.traffic_class)
      .set(ads::flow_label, route.flow_label)
      .set(ads::gid, route.destination)
      .set(ads::dscp, ethernet ? route.traffic_class >> 2 : 0)
      .set(ethernet ? ads::priority : ads::service_level, address.service_level)
      .set(ads::port, address.port);
}

/// Takes the QP to `all.state`, with those of `all` that this requires, and those `wanted` that it
/// allows.
Result<> change_state(adapter::QueuePair& qp, QpChange all, std::uint32_t wanted) {
  const QpState from = qp.core().record().connection.state.load();
  const auto checked = adapter::check_transition(qp.core().type(), from, *all.state, wanted, false);
  if (const auto wrong = checked ? std::nullopt : checked.error().as<reasons::WrongAttributes>()) {
    wanted = (wanted | wrong->missing) & ~wrong->surplus;
  }
  const auto keep = [&](auto& field, std::uint32_t attribute) {
    if ((wanted & attribute) == 0) field.reset();
  };
  keep(all.access, bit::access);
  keep(all.pkey_index, bit::pkey_index);
  keep(all.port, bit::port);
  keep(all.qkey, bit::qkey);
  keep(all.address, bit::address);
  keep(all.mtu, bit::mtu);
  keep(all.timeout, bit::timeout);
  keep(all.retry_count, bit::retry_count);
  keep(all.rnr_retry_count, bit::rnr_retry_count);
  keep(all.receive_psn, bit::receive_psn);
  keep(all.initiator_depth, bit::initiator_depth);
  keep(all.alternate_path, bit::alternate_path);
  keep(all.min_rnr_timer, bit::min_rnr_timer);
  keep(all.send_psn, bit::send_psn);
  keep(all.responder_depth, bit::responder_depth);
  keep(all.migration, bit::migration);
  keep(all.destination, bit::destination);
  return qp.modify(all);
}

}  // namespace

Access remote_access_in(Fields context, Field reads, Field writes, Field atomics) {
  return (context.is(reads) ? Access::remote_read : Access::none) |
         (context.is(writes) ? Access::remote_write : Access::none) |
         (context.is(atomics) ? Access::remote_atomic : Access::none);
}

bool modifies_qp(Fields command) { return step_of(command) != steps.end(); }

Result<> modify_qp(adapter::QueuePair& qp, Fields command) {
  const Step* step = step_of(command);
  if (!step->from) return qp.modify({.state = step->to});
  SOFTHCA_TRY(command.reaches(qpc::umem_offset.at));
  const adapter::QpRecord& record = qp.core().record();
  const QpState state = record.connection.state.load();
  if (state != *step->from) return refuse(reasons::WrongCurrentState{*step->from, state});

  const Fields context = command.from(qpc::start);
  const std::uint32_t options = command.get(qpc::options);
  std::uint32_t wanted = 0;
  for (std::size_t at = 0; at < optional_attributes.size(); ++at) {
    if ((options >> at & 1) != 0) wanted |= optional_attributes[at];
  }
  const Access given =
      remote_access_in(context, qpc::remote_read, qpc::remote_write, qpc::remote_atomic);
  Access access = Access::none;
  for (std::size_t at = 0; at < optional_access.size(); ++at) {
    const bool changes = state == QpState::reset || (options >> (at + 1) & 1) != 0;
    access =
        access | ((changes ? given : record.connection.parameters.access) & optional_access[at]);
  }
  const bool ethernet = qp.adapter().ports().front().ethernet();
  const Path path = path_in(context.from(qpc::path), record.port(), ethernet);
  const auto depth_in = [&](Field logarithm) {
    return static_cast<std::uint8_t>(1U << context.get(logarithm));
  };
  return change_state(
      qp,
      {.state = step->to,
       .access = access,
       .pkey_index = path.pkey_index,
       .port = path.address.port,
       .qkey = context.get<Qkey>(qpc::qkey),
       .address = path.address,
       .mtu = context.get<Mtu>(qpc::mtu),
       .timeout = path.timeout,
       .retry_count = context.get<std::uint8_t>(qpc::retry_count),
       .rnr_retry_count = context.get<std::uint8_t>(qpc::rnr_retry_count),
       .receive_psn = Psn(context.get(qpc::receive_psn)),
       .initiator_depth = depth_in(qpc::log_initiator_depth),
       .alternate_path = path_in(context.from(qpc::alternate_path), record.port(), ethernet),
       .min_rnr_timer = context.get<std::uint8_t>(qpc::min_rnr_timer),
       .send_psn = Psn(context.get(qpc::send_psn)),
       .responder_depth = depth_in(qpc::log_responder_depth),
       .migration = migration_states[context.get(qpc::migration)],
       .destination = context.get<Qpn>(qpc::destination)},
      wanted);
}

Result<> start_dc_target(adapter::QueuePair& qp, Fields context) {
  QpChange all{.state = QpState::init,
               .access = remote_access_in(context, dctc::remote_read, dctc::remote_write,
                                          dctc::remote_atomic),
               .pkey_index = context.get<std::uint16_t>(dctc::pkey_index),
               .port = std::max(context.get<PortNumber>(dctc::port), PortNumber{1}),
               .address = Address{},
               .mtu = context.get<Mtu>(dctc::mtu),
               .min_rnr_timer = context.get<std::uint8_t>(dctc::min_rnr_timer)};
  SOFTHCA_TRY(change_state(qp, all, 0));
  all.state = QpState::rtr;
  return change_state(qp, all, 0);
}

void query_qp(const adapter::QueuePair& qp, const Answer& answer) {
  const adapter::QpRecord& record = qp.core().record();
  const transport::Parameters& parameters = record.connection.parameters;
  const QpAttributes now = qp.core().query();
  const auto log_of_count = [](std::uint32_t count) {
    return std::countr_zero(std::max(count, 1U));
  };
  const auto* service =
      std::ranges::find(qpc::services, parameters.type, &std::pair<std::uint8_t, QpType>::second);
  const auto receives = parameters.shared_receives       ? qpc::Receives::shared
                        : record.receive_ring.count != 0 ? qpc::Receives::own
                                                         : qpc::Receives::none;
  const Answer context = answer.from(qpc::start);
  context.set(qpc::state, number_of(states, now.state))
      .set(qpc::service, service != qpc::services.end() ? service->first : 0)
      .set(qpc::migration, number_of(migration_states, now.migration))
      .set(qpc::domain, parameters.domain)
      .set(qpc::mtu, now.mtu)
      .set(qpc::log_max_message, log_of_count(parameters.max_message))
      .set(qpc::log_receives, log_of_count(record.receive_ring.count))
      .set(qpc::log_receive_units, log_of_count(now.capacity.receive_segments))
      .set(qpc::no_send_queue, record.send_ring.count == 0)
      .set(qpc::log_send_blocks, log_of_count(record.send_ring.count))
      .set(qpc::user_index, record.completion_handle)
      .set(qpc::destination, now.destination)
      .set(qpc::log_initiator_depth, log_of_count(now.initiator_depth))
      .set(qpc::retry_count, now.retry_count)
      .set(qpc::rnr_retry_count, now.rnr_retry_count)
      .set(qpc::send_psn, now.send_psn.value())
      .set(qpc::send_cq, record.send_cq)
      .set(qpc::log_responder_depth, log_of_count(now.responder_depth))
      .set(qpc::remote_read, allows(now.access, Access::remote_read))
      .set(qpc::remote_write, allows(now.access, Access::remote_write))
      .set(qpc::remote_atomic, allows(now.access, Access::remote_atomic))
      .set(qpc::min_rnr_timer, now.min_rnr_timer)
      .set(qpc::receive_psn, now.receive_psn.value())
      .set(qpc::receive_cq, record.receive_cq)
      .set(qpc::qkey, now.qkey)
      .set(qpc::receive_kind, receives)
      .set(qpc::srq, record.srq);
  const bool ethernet = qp.adapter().ports().front().ethernet();
  describe_path(now.path, ethernet, context.from(qpc::path));
  describe_path(now.alternate_path, ethernet, context.from(qpc::alternate_path));
}

}  // namespace softhca::model::mlx5::devx
