#include "adapter/queue_pair.hpp"

#include <algorithm>

#include "adapter/work_queues.hpp"
#include "base/addresses.hpp"

namespace softhca::adapter {

QueuePair::QueuePair(Context& context, ObjectKind kind) : Object(context, kind) {}

QueuePair::~QueuePair() { drop_core(); }

void QueuePair::drop_core() {
  if (!core_) return;
  leave_groups();
  std::erase(core_->handles, this);
  core_.reset();
}

Result<> QueuePair::create(const QpOptions& options) {
  auto core = std::make_shared<QpCore>(adapter());
  SOFTHCA_TRY(core->create(context(), options));
  core_ = std::move(core);
  core_->handles.push_back(this);
  domain_ = Use(options.domain);
  xrc_domain_ = Use(options.xrc_domain);
  send_cq_ = Use(options.send_cq);
  receive_cq_ = Use(options.receive_cq);
  srq_ = Use(options.srq);
  user_handle = options.user_handle;
  return {};
}

Result<> QueuePair::create(XrcDomain& domain, Qpn number) {
  const auto found = adapter().qps.find(adapter().state().index_of_qp(raw(number)));
  if (found == adapter().qps.end() || found->second->record().identity.load() != raw(number) ||
      found->second->record().xrc_domain != domain.number()) {
    return refuse(reasons::NoSuchQp{number});
  }
  core_ = found->second->shared_from_this();
  core_->handles.push_back(this);
  xrc_domain_ = Use(&domain);
  return {};
}

Result<> QueuePair::create(ProtectionDomain& domain, IndirectionTable& table,
                           const ReceiveHash& hash) {
  SOFTHCA_TRY(create({.type = QpType::raw_packet, .domain = &domain}));
  table_ = Use(&table);
  hash_ = std::make_unique<ReceiveHash>(hash);
  if (!adapter().limits().free_indirection) return {};
  SOFTHCA_TRY(modify({.state = QpState::init, .port = 1}));
  return modify({.state = QpState::rtr});
}

Spreading QueuePair::spreading() const {
  if (!hash_) return {};
  return {table_->first_row(), static_cast<std::uint32_t>(table_->queues().size()), *hash_};
}

/// Work queues are on the port of their RSS QPs, which must agree.
Result<> QueuePair::bring_up_table(PortNumber port) const {
  PortNumber taken = port;
  context().for_each<QueuePair>([&](const QueuePair& other) {
    const QpRecord& record = other.core().record();
    if (&other != this && other.hash_ && record.connection.state.load() != QpState::reset &&
        record.port() != port && other.table_->overlaps(*table_.get())) {
      taken = record.port();
    }
  });
  if (taken != port) return refuse(reasons::PortsDiffer{port, taken});
  for (const Use<WorkQueue>& queue : table_->queues()) SOFTHCA_TRY(queue->move_to(port));
  return {};
}

Result<> QueuePair::modify(const QpChange& change) {
  SOFTHCA_TRY(check_alive());
  if (context().before_qp_change) context().before_qp_change(handle());
  if (hash_ && change.port && change.state == QpState::init) {
    SOFTHCA_LET(port, adapter().port(*change.port));
    if (port->ethernet()) SOFTHCA_TRY(bring_up_table(*change.port));
  }
  if (adapter().before_modify) adapter().before_modify(*core_, change);
  SOFTHCA_TRY(core_->modify(change, context().privileged()));
  if (adapter().on_modify) adapter().on_modify(*core_, change);
  return {};
}

Result<> QueuePair::retire() {
  if (!groups_.empty() && !context().privileged() && !context().closing()) {
    return refuse(reasons::InUse{object_kind, static_cast<std::uint32_t>(groups_.size())});
  }
  if (context().before_qp_change && !context().closing()) context().before_qp_change(handle());
  leave_groups();
  return core_->handles.size() == 1 ? core_->retire() : Result<>{};
}

std::optional<std::uint32_t> QueuePair::number_for_handle() const {
  // An XRC target has no doorbell, and any number of handles.
  if (core_->type() == QpType::xrc_target) return std::nullopt;
  return adapter().state().index_of_qp(core_->identity());
}

void QueuePair::withdraw_from_tables() {
  leave_groups();
  core_->leave_port_tables();
}

void QueuePair::leave_groups() {
  for (const auto& [group, lids] : groups_) adapter().multicast.detach(group, core_->identity());
  groups_.clear();
}

Result<> QueuePair::attach(const Gid& group, Lid lid) {
  SOFTHCA_TRY(check_alive());
  if (core_->type() != QpType::ud) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, raw(core_->type())});
  }
  // RoCE v2 names an IPv4 group by its mapped address.
  if (!names_group(group)) {
    return refuse(reasons::InvalidValue{Quantity::multicast_gid, group.bytes[0]});
  }
  // A QP that has no port yet may end up on any.
  const PortNumber on = core_->record().port();
  const bool needs_lid = std::ranges::none_of(adapter().ports(), [&](const Port& port) {
    return port.ethernet() && (on == 0 || on == port.number());
  });
  if (needs_lid && (lid < first_multicast_lid || lid == permissive_lid)) {
    return refuse(reasons::InvalidValue{Quantity::multicast_lid, raw(lid)});
  }
  if (!groups_.contains(group)) SOFTHCA_TRY(adapter().multicast.attach(group, core_->identity()));
  groups_[group].insert(lid);
  return {};
}

Result<> QueuePair::detach(const Gid& group, std::optional<Lid> lid) {
  const auto found = groups_.find(group);
  if (found == groups_.end() || (lid && found->second.erase(*lid) == 0)) {
    return refuse(reasons::NoSuchObject{ObjectKind::multicast_group, core_->identity()});
  }
  if (lid && !found->second.empty()) return {};
  groups_.erase(found);
  adapter().multicast.detach(group, core_->identity());
  return {};
}

Flow::~Flow() { Flow::withdraw_from_tables(); }

void Flow::withdraw_from_tables() {
  if (record_ == nullptr) return;
  std::exchange(record_, nullptr)->qp.store(0);
  auto& [used, flows, rows] = adapter().state().steering;
  while (used != 0 && flows[used - 1].qp.load() == 0) --used;
}

Result<> Flow::create(QueuePair& qp, const FlowRule& rule) {
  if (!adapter().limits().flow_steering || (rule.extended && !adapter().limits().extended_flows) ||
      (rule.dont_trap && rule.kind != FlowKind::normal)) {
    return refuse(reasons::Unsupported{Quantity::flow_rule, raw(rule.kind)});
  }
  const QpType type = qp.core().type();
  if (type != QpType::raw_packet && type != QpType::ud) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, raw(type)});
  }
  SOFTHCA_LET(port, adapter().port(rule.port));
  if (type == QpType::raw_packet && !port->ethernet()) {
    return refuse(reasons::WrongLinkLayer{rule.port, LinkLayer::ethernet});
  }
  SOFTHCA_TRY(adapter().gate.pass());

  auto& [used, flows, rows] = adapter().state().steering;
  auto* gap = std::ranges::find_if(flows, [](const FlowRecord& flow) { return flow.qp == 0; });
  if (gap == flows.end()) return refuse(reasons::Exhausted{object_kind, flows.size()});
  qp_ = Use(&qp);
  record_ = gap;
  record_->rule = rule;
  record_->spreading = qp.spreading();
  record_->qp.store(qp.core().identity());
  used = std::max(used.load(), static_cast<std::uint32_t>(gap - flows.begin() + 1));
  return {};
}

}  // namespace softhca::adapter
