// A queue pair itself, apart from the handles on it: an XRC target can have many.
#pragma once

#include <memory>
#include <vector>

#include "adapter/queues.hpp"

namespace softhca::adapter {

struct QpOptions {
  QpType type = QpType::rc;
  /// An XRC target has only `xrc_domain`; an XRC initiator has no receive CQ.
  ProtectionDomain* domain = nullptr;
  XrcDomain* xrc_domain = nullptr;
  CompletionQueue* send_cq = nullptr;
  CompletionQueue* receive_cq = nullptr;
  SharedReceiveQueue* srq = nullptr;
  QpLayout layout;
  bool signal_all = false;
  bool block_own_multicast = false;
  std::uint64_t user_handle = 0;

  // For privileged consumers.
  /// Of a special QP.
  PortNumber port = 0;
  /// A network interface's QP takes its number from the steering range.
  bool network_interface = false;
  /// One of a range that the consumer has reserved from the adapter's `qp_numbers`.
  std::optional<std::uint32_t> reserved_index;
  /// Then `reserved_index` is for everybody.
  bool work_queue = false;
};

class QpCore : public std::enable_shared_from_this<QpCore> {
 public:
  explicit QpCore(Adapter& adapter) : adapter_(adapter) {}
  QpCore(const QpCore&) = delete;
  QpCore& operator=(const QpCore&) = delete;
  ~QpCore();

  Result<> create(const Context& context, const QpOptions& options);
  /// All of it or nothing. After Busy, repeat the call.
  Result<> modify(QpChange change, bool privileged);
  [[nodiscard]] QpAttributes query() const;
  /// Takes it off the fabric. Busy while an executor still has it.
  Result<> retire();
  /// Puts it into the error state, unless it is in RESET. False if nothing changed.
  bool fail();
  void report_events();
  void leave_port_tables();

  [[nodiscard]] QpRecord& record() const { return adapter_.state().qp(identity_); }
  [[nodiscard]] QpType type() const { return record().connection.parameters.type; }
  /// What its consumer and its peers call it.
  [[nodiscard]] Qpn number() const { return record().connection.parameters.number; }
  /// What its completions call it. The two differ for special QPs.
  [[nodiscard]] std::uint32_t identity() const { return identity_; }
  /// A virtual function's QP1. Its traffic is that of the physical function's, which carries it.
  [[nodiscard]] bool is_proxy() const {
    return type() == QpType::gsi && adapter_.state().is_virtual();
  }
  [[nodiscard]] bool completes_into(Cqn cq) const;
  void add_traffic(PortNumber port, TrafficTotals& totals) const;
  /// Hands what it has sent since the last time to the table from which the switches count.
  void report_traffic();

  /// Who gets its events.
  std::vector<Object*> handles;

 private:
  /// A RoCE path's rows in its port's tables.
  struct PathRows {
    AddressTable::Row mac, vlan;
    GidHold gid;
  };

  Result<> take_number(const QpOptions& options);
  Result<> check_values(QpChange& change, QpState from, QpState to) const;
  [[nodiscard]] Result<> check_path(const Path& path) const;
  [[nodiscard]] Result<> check_infiniband(PortNumber port) const;
  Result<PathRows> hold_rows(const QpChange& change, QpState to) const;
  void apply(const QpChange& change);
  void apply_paths(const QpChange& change);
  void enter(QpState from, QpState to);
  void reset();
  Result<> void_completions(QpEnd end);
  /// A port's link is up from its QP0's RTR until its RESET, ERR or end.
  void govern_link(QpState state);

  Adapter& adapter_;
  Number index_;
  std::uint32_t identity_ = 0;
  QpCapacity capacity_;
  bool holds_link_up_ = false;
  PathRows rows_;
  /// By port: the packets and bytes that `report_traffic` has handed over.
  std::array<std::pair<std::uint64_t, std::uint64_t>, max_ports> reported_{};
};

/// Both of a QP's locks. While they cannot be had, executors are asked to keep off.
class StillQp {
 public:
  StillQp(QpRecord& qp, const Locker& locker)
      : sending_(qp.sending.lock, locker), receiving_(qp.receiving.lock, locker) {
    if (qp.wanted.load() != !*this) qp.wanted.store(!*this);
  }
  explicit operator bool() const { return sending_ && receiving_; }

 private:
  Locked sending_;
  Locked receiving_;
};

}  // namespace softhca::adapter
