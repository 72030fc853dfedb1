// A context's handle on a queue pair, with its multicast groups and steering rules.
#pragma once

#include <map>
#include <set>

#include "adapter/qp_core.hpp"

namespace softhca::adapter {

class IndirectionTable;

class QueuePair : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::queue_pair;
  explicit QueuePair(Context& context, ObjectKind kind = object_kind);
  ~QueuePair() override;

  Result<> create(const QpOptions& options);
  /// Opens an XRC target that exists. It lives until its last handle goes.
  Result<> create(XrcDomain& domain, Qpn number);
  /// An RSS QP, which has no queues: its frames go to the table's.
  Result<> create(ProtectionDomain& domain, IndirectionTable& table, const ReceiveHash& hash);

  [[nodiscard]] QpCore& core() const { return *core_; }
  [[nodiscard]] Spreading spreading() const;
  Result<> modify(const QpChange& change);

  Result<> attach(const Gid& group, Lid lid);
  /// Without a LID it undoes all attachments to the group.
  Result<> detach(const Gid& group, std::optional<Lid> lid = {});
  [[nodiscard]] const std::map<Gid, std::set<Lid>>& groups() const { return groups_; }

 protected:
  /// The QP goes, and with it its number.
  void drop_core();

 private:
  Result<> bring_up_table(PortNumber port) const;
  Result<> retire() override;
  void withdraw_from_tables() override;
  [[nodiscard]] std::optional<std::uint32_t> number_for_handle() const override;
  void leave_groups();

  Use<ProtectionDomain> domain_;
  Use<XrcDomain> xrc_domain_;
  Use<CompletionQueue> send_cq_, receive_cq_;
  Use<SharedReceiveQueue> srq_;
  Use<IndirectionTable> table_;
  std::unique_ptr<const ReceiveHash> hash_;
  std::shared_ptr<QpCore> core_;
  /// With the LIDs that it was attached by.
  std::map<Gid, std::set<Lid>> groups_;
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
