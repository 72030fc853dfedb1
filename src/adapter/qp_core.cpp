// A queue pair's beginning and end, its events and its query.
#include "adapter/qp_core.hpp"

#include "adapter/completion_ring.hpp"

namespace softhca::adapter {
namespace {

/// Causes before their effects.
constexpr std::array event_order{EventType::communication_established,
                                 EventType::path_migration_failed,
                                 EventType::path_migrated,
                                 EventType::send_queue_drained,
                                 EventType::qp_invalid_request,
                                 EventType::qp_access_error,
                                 EventType::qp_fatal,
                                 EventType::last_wqe_reached};

Result<> check_options(const Context& context, const QpOptions& options) {
  const QpType type = options.type;
  if (!context.adapter().limits().has(type)) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(type)});
  }
  if (!context.privileged() && (is_special(type) || options.network_interface ||
                                (options.reserved_index && !options.work_queue))) {
    return refuse(reasons::PrivilegedOnly{Quantity::qp_type, raw(type)});
  }
  if (options.network_interface && type != QpType::ud) {
    return refuse(reasons::InvalidValue{Quantity::qp_flags, raw(type)});
  }
  if (options.srq != nullptr && options.srq->xrc()) {
    return refuse(
        reasons::NoSuchObject{ObjectKind::shared_receive_queue, raw(options.srq->number())});
  }
  if (type == QpType::dc_target && (options.srq == nullptr || options.receive_cq == nullptr)) {
    return refuse(reasons::NoSuchObject{ObjectKind::shared_receive_queue, 0});
  }
  if (is_special(type)) {
    SOFTHCA_LET(port, context.adapter().port(options.port));
    if (type == QpType::smi && port->ethernet()) {
      return refuse(reasons::WrongLinkLayer{options.port, LinkLayer::infiniband});
    }
  }
  return {};
}

}  // namespace

Result<> QpCore::take_number(const QpOptions& options) {
  const auto fixed = is_special(options.type)
                         ? adapter_.state().special_qp_index(options.type, options.port)
                         : options.reserved_index;
  // A virtual function cannot manage the subnet.
  if (options.type == QpType::smi && adapter_.state().is_virtual()) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(options.type)});
  }
  if (fixed && adapter_.qps.contains(*fixed))
    return refuse(reasons::InUse{ObjectKind::queue_pair, 1});
  NumberPool& pool = options.network_interface ? adapter_.steering_qp_numbers : adapter_.qp_numbers;
  SOFTHCA_LET(index, fixed ? Number::adopt(*fixed, adapter_.qp_memory)
                           : Number::take(pool, &adapter_.qp_memory));
  index_ = std::move(index);
  return {};
}

Result<> QpCore::create(const Context& context, const QpOptions& options) {
  SOFTHCA_TRY(check_options(context, options));
  SOFTHCA_TRY(take_number(options));
  const Ring send = placed(context, options.layout.send, RingKind::send, index_.value());
  const Ring receive = placed(context, options.layout.receive, RingKind::receive, index_.value());
  SOFTHCA_TRY(open_ring(context, send));
  SOFTHCA_TRY(open_ring(context, receive));
  identity_ = adapter_.state().qp_number_base() | index_.value() |
              (options.type == QpType::xrc_target ? xrc_qp_bit : 0);
  capacity_ = options.layout.granted;

  // The locks stay as they are: a late packet's executor may hold one for a moment.
  QpRecord& qp = record();
  qp.wanted.store(false);
  qp.ringing.store(Ringing::unknown);
  qp.network_interface = options.network_interface;
  qp.blocks_own_multicast = options.block_own_multicast;
  qp.owner = options.type == QpType::xrc_target ? ProcessId::none : context.owner();
  qp.connection.parameters = {
      .type = options.type,
      .signal_all = options.signal_all,
      .shared_receives = options.srq != nullptr || options.type == QpType::xrc_target,
      .number = Qpn{is_special(options.type) ? raw(options.type) : identity_},
      .domain = options.domain != nullptr ? options.domain->number() : memory::Domain{}};
  qp.send_cq = options.send_cq != nullptr ? options.send_cq->number() : Cqn{};
  qp.receive_cq = options.receive_cq != nullptr ? options.receive_cq->number() : Cqn{};
  // With a ring of its own, the first post says so.
  if (options.srq != nullptr && options.receive_cq != nullptr)
    options.receive_cq->record().takes_receives = true;
  qp.allowances.store({});
  qp.srq = options.srq != nullptr ? options.srq->number() : Srqn{};
  qp.xrc_domain =
      options.xrc_domain != nullptr ? options.xrc_domain->number() : XrcDomainNumber::none;
  qp.send_ring = send;
  qp.receive_ring = receive;
  qp.completion_handle = options.layout.completion_handle;
  qp.dc_key = options.layout.access_key;
  qp.paths[0].address.port = options.port;
  qp.connection.migration.store({});
  qp.connection.events.store(0);
  std::construct_at(&qp.sending.traffic);
  std::construct_at(&qp.receiving.traffic);
  reset();
  if (options.type == QpType::ud) adapter_.site().fabric.state().network.has_had_datagram_qp = true;
  qp.identity.store(identity_);
  adapter_.state().toggle_qp_record(index_.value());
  adapter_.qps.emplace(index_.value(), this);
  return {};
}

QpCore::~QpCore() {
  if (identity_ == 0) return;
  record().identity.store(0);
  report_traffic();
  govern_link(QpState::reset);
  Adapter& carrier = is_proxy() ? *adapter_.physical_function : adapter_;
  for (Port& port : carrier.ports()) add_traffic(port.number(), port.past_traffic);
  adapter_.state().toggle_qp_record(index_.value());
  adapter_.qps.erase(index_.value());
}

Result<> QpCore::retire() {
  record().identity.store(0);
  if (!StillQp(record(), adapter_.site().locker)) return refuse(reasons::Busy{});
  return void_completions(QpEnd::destroyed);
}

Result<> QpCore::void_completions(QpEnd end) {
  const QpRecord& qp = record();
  // The provider removes the QP's CQEs as soon as the command has returned.
  if (!adapter_.site().finish_copies(qp.owner)) return refuse(reasons::Busy{});
  if (qp.completion_handle == 0) return {};
  AdapterState& state = adapter_.state();
  const auto free_places = [&](std::uint32_t count) {
    const auto srq = adapter_.srqs.find(qp.srq);
    if (count == 0 || srq == adapter_.srqs.end()) return;
    if (memory::Space* owner = adapter_.site().spaces.find(qp.owner)) {
      adapter_.model().codec().free_srq_places(*owner, srq->second->user_handle,
                                               state.srq(qp.srq).ring, count);
    }
  };
  for (const Cqn cq : {qp.send_cq, qp.receive_cq}) {
    if (cq == Cqn{}) continue;
    CompletionRing ring(adapter_.site(), state, adapter_.model().codec(), state.cq(cq));
    if (!ring) return refuse(reasons::Busy{});
    free_places(ring.void_entries_of(qp, end));
  }
  // A receive that a message has only begun to fill.
  if (end == QpEnd::destroyed && qp.receiving.hold.load().from_srq) free_places(1);
  return {};
}

bool QpCore::fail() {
  if (record().connection.state.load() == QpState::reset || !record().connection.fail())
    return false;
  adapter_.site().attend(adapter_.state(), record());
  return true;
}

void QpCore::leave_port_tables() {
  record().network_interface = false;
  rows_ = {};
}

void QpCore::govern_link(QpState state) {
  if (type() != QpType::smi || !adapter_.check_alive()) return;
  const bool open = state >= QpState::rtr && state != QpState::error;
  if (std::exchange(holds_link_up_, open) == open) return;
  Port& port = adapter_.ports()[record().port() - 1];
  if (port.keeper != nullptr) port.keeper->open_qp0(port, open);
}

void QpCore::report_events() {
  govern_link(record().connection.state.load());
  const transport::EventSet events = record().connection.events.fetch_and(transport::flush_owed);
  for (const EventType type : event_order) {
    if ((events & transport::bit_of(type)) == 0) continue;
    for (Object* handle : handles) {
      // The mlx4 driver drops a work queue's events.
      if (handle->kind() == ObjectKind::queue_pair) handle->post(type);
    }
  }
}

bool QpCore::completes_into(Cqn cq) const {
  return record().send_cq == cq || record().receive_cq == cq;
}

void QpCore::add_traffic(PortNumber port, TrafficTotals& totals) const {
  totals.add(record().sending.traffic[port - 1]);
  totals.add(record().receiving.traffic[port - 1]);
}

void QpCore::report_traffic() {
  // A datagram's sender reports it, and so does DC's, since each may go elsewhere.
  if (!is_connected(type()) || is_dc(type())) return;
  const Lid lid = std::max(record().sending.route.to_lid, record().receiving.route.to_lid);
  for (const Port& port : adapter_.ports()) {
    TrafficTotals now;
    add_traffic(port.number(), now);
    const auto [packets, bytes] =
        std::exchange(reported_[port.number() - 1], {now.sent_packets, now.sent_bytes});
    if (now.sent_packets == packets || port.ethernet() || port.record().has_lid(lid)) continue;
    adapter_.site()
        .fabric.destinations_of(port.record().place)
        .count(lid, now.sent_packets - packets, now.sent_bytes - bytes);
  }
}

QpAttributes QpCore::query() const {
  const QpRecord& qp = record();
  const transport::Parameters& parameters = qp.connection.parameters;
  const QpState state = qp.connection.state.load();
  if (state == QpState::reset) {
    QpAttributes fixed{.state = state, .capacity = capacity_, .signal_all = parameters.signal_all};
    adapter_.model().report(fixed);
    return fixed;
  }
  const bool has_mtu = parameters.mtu >= bytes_of(Mtu::bytes_256) && type() != QpType::raw_packet;
  QpAttributes attributes{
      .state = state,
      .draining = state == QpState::sqd && qp.sending.state.draining,
      .mtu = has_mtu ? static_cast<Mtu>(std::countr_zero(parameters.mtu / 128)) : Mtu{},
      .migration = qp.connection.paths().state,
      .qkey = parameters.qkey,
      .receive_psn = qp.receiving.rc.expected_psn,
      .send_psn = qp.sending.state.unsent_psn,
      .destination = qp.destination,
      .access = parameters.access,
      .path = qp.path(),
      .alternate_path = qp.alternate_path(),
      .initiator_depth = parameters.initiator_depth,
      .responder_depth = parameters.responder_depth,
      .min_rnr_timer = parameters.min_rnr_timer,
      .retry_count = parameters.retry_count,
      .rnr_retry_count = parameters.rnr_retry_count,
      .capacity = capacity_,
      .signal_all = parameters.signal_all};
  adapter_.model().report(attributes);
  return attributes;
}

}  // namespace softhca::adapter
