// Modify-QP: everything that can fail comes first, and then nothing can.
#include "adapter/qp_core.hpp"
#include "adapter/qp_transitions.hpp"

namespace softhca::adapter {
namespace {

/// A jumbo frame with two VLAN tags.
constexpr std::uint32_t max_frame_size = 9622;

std::uint64_t value_of(const Mac& mac) {
  std::uint64_t value = 0;
  for (const std::uint8_t byte : mac) value = value << 8 | byte;
  return value;
}

}  // namespace

Result<> QpCore::modify(QpChange change, bool privileged) {
  QpRecord& qp = record();
  const StillQp still(qp, adapter_.site().locker);
  if (!still) return refuse(reasons::Busy{});
  SOFTHCA_TRY(adapter_.check_alive());

  const QpState from = qp.connection.state.load();
  const QpState to = change.state.value_or(from);
  SOFTHCA_TRY(at_most(Quantity::qp_state, raw(to), raw(QpState::error)));
  if (change.current_state.value_or(from) != from) {
    return refuse(reasons::WrongCurrentState{*change.current_state, from});
  }
  SOFTHCA_TRY(check_transition(type(), from, to, mask_of(change), privileged));
  if (from == QpState::sqd && qp.sending.state.draining && (to == from || to == QpState::rts)) {
    return refuse(reasons::StillDraining{});
  }
  // Each WQE has its own.
  if (is_dc(type())) change.address.reset();
  SOFTHCA_TRY(check_values(change, from, to));
  SOFTHCA_LET(rows, hold_rows(change, to));
  if (to == QpState::reset) SOFTHCA_TRY(void_completions(QpEnd::reset));

  rows_ = std::move(rows);
  adapter_.model().adjust(change);
  apply(change);
  enter(from, to);
  return {};
}

Result<> QpCore::check_path(const Path& path) const {
  SOFTHCA_TRY(adapter_.check(path.address));
  SOFTHCA_LET(port, adapter_.port(path.address.port));
  return at_most(Quantity::pkey_index, path.pkey_index, port->pkeys().size() - 1);
}

Result<> QpCore::check_infiniband(PortNumber port) const {
  if (adapter_.state().port(port).link_layer == LinkLayer::infiniband) return {};
  return refuse(reasons::WrongLinkLayer{port, LinkLayer::infiniband});
}

/// Also names the port that a new address implies, and may clamp the MTU to the port's.
Result<> QpCore::check_values(QpChange& change, QpState from, QpState to) const {
  const Limits& limits = adapter_.limits();
  if (to == QpState::reset || to == QpState::error) return {};
  if (change.address) {
    SOFTHCA_TRY(adapter_.check(*change.address));
    if (from == QpState::sqd && !change.port) change.port = change.address->port;
  }
  const PortNumber number = change.port.value_or(record().port());
  SOFTHCA_LET(port, adapter_.port(number));
  if (change.address && change.address->port != number) {
    return refuse(reasons::PortsDiffer{change.address->port, number});
  }
  if (type() == QpType::raw_packet && !port->ethernet()) {
    return refuse(reasons::WrongLinkLayer{number, LinkLayer::ethernet});
  }
  if (change.pkey_index) {
    SOFTHCA_TRY(at_most(Quantity::pkey_index, *change.pkey_index, port->pkeys().size() - 1));
  }
  if (change.alternate_path) {
    SOFTHCA_TRY(check_path(*change.alternate_path));
    SOFTHCA_TRY(check_infiniband(change.alternate_path->address.port));
  }
  // An Ethernet address means nothing on another port, and has no alternate.
  const bool keeps_address = from == QpState::sqd && !change.address && number != record().port();
  const bool may_migrate =
      change.migration.value_or(record().connection.paths().state) != MigrationState::migrated;
  if (keeps_address) SOFTHCA_TRY(check_infiniband(record().port()));
  if (keeps_address || may_migrate || change.alternate_path) SOFTHCA_TRY(check_infiniband(number));
  if (change.migration) {
    SOFTHCA_TRY(
        at_most(Quantity::migration_state, raw(*change.migration), raw(MigrationState::armed)));
    const bool has_alternate = change.alternate_path || record().alternate_path().address.port != 0;
    if (*change.migration != MigrationState::migrated && !has_alternate) {
      return refuse(reasons::InvalidValue{Quantity::migration_state, raw(*change.migration)});
    }
  }
  if (change.mtu && (*change.mtu < Mtu::bytes_256 || *change.mtu > limits.mtu)) {
    return refuse(reasons::InvalidValue{Quantity::mtu, raw(*change.mtu)});
  }
  // Packets for other machines have to fit the real interface.
  const bool leaves = port->ethernet() && adapter_.site().fabric.state().network.listening;
  if (change.mtu && (limits.clamps_path_mtu || leaves)) {
    change.mtu = std::min(*change.mtu, port->mtu());
  }
  SOFTHCA_TRY(at_most(Quantity::initiator_depth, change.initiator_depth.value_or(0),
                      limits.initiator_depth));
  return at_most(Quantity::responder_depth, change.responder_depth.value_or(0),
                 limits.responder_depth);
}

/// The rows that it will hold if the modify succeeds. Until then it holds the old ones too.
Result<QpCore::PathRows> QpCore::hold_rows(const QpChange& change, QpState to) const {
  if (to == QpState::reset) return PathRows{};
  const bool by_address = change.address.has_value();
  if (!by_address && (is_connected(type()) || to != QpState::rtr)) return rows_;
  SOFTHCA_LET(port, adapter_.port(by_address ? change.address->port : record().port()));
  PathRows rows;
  if (!port->ethernet()) return rows;

  const GidEntry source = by_address ? port->gids()[change.address->global->source_gid_index]
                                     : GidEntry{.mac = port->record().mac};
  SOFTHCA_LET(mac, port->macs.hold(value_of(source.mac)));
  rows.mac = mac;
  if (by_address) rows.gid = port->hold_source_of(*change.address);
  if (source.vlan != no_vlan) {
    SOFTHCA_LET(vlan, port->vlans.hold(source.vlan));
    rows.vlan = vlan;
  }
  return rows;
}

/// Values that are too wide for their field lose their top bits, as in hardware.
void QpCore::apply(const QpChange& change) {
  QpRecord& qp = record();
  transport::Parameters& parameters = qp.connection.parameters;
  const Access flushes =
      parameters.placement ? Access::flush_global | Access::flush_persistent : Access::none;
  if (change.access) parameters.access = *change.access & (remote_access | flushes);
  if (change.qkey) parameters.qkey = *change.qkey;
  if (change.mtu) parameters.mtu = bytes_of(*change.mtu);
  if (change.retry_count) parameters.retry_count = *change.retry_count % 8;
  if (change.rnr_retry_count) parameters.rnr_retry_count = *change.rnr_retry_count % 8;
  if (change.min_rnr_timer) parameters.min_rnr_timer = *change.min_rnr_timer % 32;
  if (change.initiator_depth) parameters.initiator_depth = *change.initiator_depth;
  if (change.responder_depth) parameters.responder_depth = *change.responder_depth;
  if (change.destination) qp.destination = Qpn{raw(*change.destination) & raw(multicast_qpn)};
  if (change.receive_psn) qp.receiving.rc.expected_psn = *change.receive_psn;
  if (change.send_psn) qp.sending.state.start_at(*change.send_psn);
  if (change.state == QpState::sqd && qp.connection.state.load() == QpState::rts) {
    parameters.notify_when_drained = change.notify_when_drained.value_or(false);
  }
  apply_paths(change);
}

void QpCore::apply_paths(const QpChange& change) {
  QpRecord& qp = record();
  // Migrating comes first, so that one call can also load the next alternate path.
  if (change.migration == MigrationState::migrated) qp.connection.migrate();
  const std::uint8_t primary = qp.connection.paths().path;
  if (change.migration) qp.connection.migration.store({*change.migration, primary});

  Path& path = qp.paths[primary];
  if (change.address) path.address = *change.address;
  if (change.port) path.address.port = *change.port;
  if (change.pkey_index) path.pkey_index = *change.pkey_index;
  if (change.timeout) path.timeout = *change.timeout;
  if (change.alternate_path) qp.paths[primary ^ 1] = *change.alternate_path;
  for (std::size_t i = 0; i < qp.paths.size(); ++i) {
    qp.paths[i].address.service_level %= 16;
    qp.connection.parameters.timeouts[i] = qp.paths[i].timeout %= 32;
  }
  qp.sending.route.forget();
  qp.receiving.route.forget();
}

void QpCore::enter(QpState from, QpState to) {
  QpRecord& qp = record();
  if (to <= QpState::init) {
    adapter_.site().fabric.state().network.forget_latest(qp.connection.parameters.number);
  }
  if (to == QpState::reset) {
    report_events();
    report_traffic();
    reset();
    govern_link(to);
    return;
  }
  if (to == QpState::error) {
    qp.connection.fail();
  } else {
    if (from == QpState::rts && to == QpState::sqd) qp.sending.state.draining = true;
    qp.connection.state.store(to);
  }
  govern_link(to);
  // Requests may be waiting to be sent, drained or flushed.
  if (to >= QpState::rts) adapter_.site().attend(adapter_.state(), qp);
}

void QpCore::reset() {
  QpRecord& qp = record();
  const transport::Parameters fixed = qp.connection.parameters;
  const PortNumber port = is_special(fixed.type) ? qp.port() : 0;
  std::uint32_t mtu = is_datagram(fixed.type) ? bytes_of(adapter_.limits().mtu) : 0;
  if (adapter_.limits().datagram_bytes != 0) mtu = adapter_.limits().datagram_bytes;
  if (fixed.type == QpType::raw_packet) mtu = max_frame_size;

  const Checks checks = adapter_.site().fabric.state().strict.checks;

  qp.connection.state.store(QpState::reset);
  qp.connection.migration.store({});
  qp.connection.events.store(0);
  qp.connection.parameters = {.type = fixed.type,
                              .signal_all = fixed.signal_all,
                              .shared_receives = fixed.shared_receives,
                              .placement = adapter_.limits().placement,
                              .strict = checks.strict(),
                              .shuffles_writes = checks.has(Check::write_order),
                              .number = fixed.number,
                              .domain = fixed.domain,
                              .mtu = mtu,
                              .max_message = adapter_.limits().max_message};
  if (fixed.type == QpType::srd) {
    qp.connection.parameters.rnr_retry_count = transport::rc::retry_for_ever;
    adapter_.state().annex_of(qp).srd.reset();
  }
  if (fixed.type == QpType::dc_target) {
    qp.connection.parameters.responder_depth = adapter_.limits().responder_depth;
  }
  qp.destination = {};
  qp.paths = {Path{.address = {.port = port}}, Path{}};
  qp.sending.route = qp.receiving.route = {};
  qp.sending.state = {};
  qp.sending.rc = {};
  qp.send_cqe_owed.store(false);
  qp.sending.announced = {};
  qp.sending.last_drop = {};
  qp.sending.tapped = {};
  qp.sending.copies_delivered = 0;
  qp.receiving.hold.store({});
  qp.receiving.posted = 0;
  qp.receiving.starved = false;
  qp.receiving.state = {};
  qp.receiving.rc = {};
  qp.receiving.records = {};
  std::construct_at(&qp.udp);
  qp.sending.notes = 0;
  qp.receiving.notes = {};
  for (const Ring& ring : {qp.send_ring, qp.receive_ring}) {
    if (!ring.record_is_doorbell && !ring.reports_progress) continue;
    if (const RingView view = adapter_.site().view(qp.owner, ring)) {
      std::memset(view.record, 0, ring.record_size);
      if (ring.reports_progress) adapter_.model().clear_requests(view);
    }
  }
}

}  // namespace softhca::adapter
