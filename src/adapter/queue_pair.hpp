// A context's handle on a queue pair, with its multicast groups and steering rules.
#pragma once

#include <set>

#include "adapter/qp_core.hpp"

namespace softhca::adapter {

class QueuePair : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::queue_pair;
  explicit QueuePair(Context& context) : Object(context, object_kind) {}
  ~QueuePair() override;

  Result<> create(const QpOptions& options);
  /// Opens an XRC target that exists. It lives until its last handle goes.
  Result<> create(XrcDomain& domain, Qpn number);

  [[nodiscard]] QpCore& core() const { return *core_; }
  Result<> modify(const QpChange& change);

  Result<> attach(const Gid& group, Lid lid);
  Result<> detach(const Gid& group);
  [[nodiscard]] const std::set<Gid>& groups() const { return groups_; }

 private:
  Result<> retire() override;
  void withdraw_from_tables() override;
  [[nodiscard]] std::optional<std::uint32_t> number_for_handle() const override;
  void leave_groups();

  Use<ProtectionDomain> domain_;
  Use<XrcDomain> xrc_domain_;
  Use<CompletionQueue> send_cq_, receive_cq_;
  Use<SharedReceiveQueue> srq_;
  std::shared_ptr<QpCore> core_;
  std::set<Gid> groups_;
};

class Flow : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::flow;
  explicit Flow(Context& context) : Object(context, object_kind) {}
  ~Flow() override;

  Result<> create(QueuePair& qp, const FlowRule& rule);

 private:
  void withdraw_from_tables() override;

  Use<QueuePair> qp_;
  FlowRecord* record_ = nullptr;
};

}  // namespace softhca::adapter
