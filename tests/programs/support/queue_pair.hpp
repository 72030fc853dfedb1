// An RC, UC or UD queue pair with its completion queues: connecting, posting and waiting.
#pragma once

#include "programs/support/buffer.hpp"

namespace programs {

constexpr std::uint32_t default_qkey = 0x11223344;
/// What a UD receive holds before the message.
constexpr std::size_t grh_bytes = 40;

struct QpShape {
  ibv_qp_type type = IBV_QPT_RC;
  ibv_qp_cap capacity{.max_send_wr = 64,
                      .max_recv_wr = 64,
                      .max_send_sge = 4,
                      .max_recv_sge = 4,
                      .max_inline_data = 64};
  bool signal_all = false;
  /// Unless these are given, the QP makes two CQs, each as large as its queue.
  ibv_cq* send_cq = nullptr;
  ibv_cq* receive_cq = nullptr;
  ibv_srq* srq = nullptr;
  /// For the CQs that the QP makes.
  ibv_comp_channel* channel = nullptr;
  /// The ibv_qp_create_send_ops_flags of a QP that posts with the ibv_wr_* calls.
  std::uint64_t operations = 0;
};

struct QpSettings {
  unsigned access = full_access;
  /// The port's, unless given.
  std::optional<ibv_mtu> mtu;
  /// 67 ms a try.
  std::uint8_t timeout = 14;
  std::uint8_t retries = 7;
  /// 7 is for ever.
  std::uint8_t rnr_retries = 7;
  /// 0.01 ms.
  std::uint8_t rnr_timer = 1;
  std::uint8_t initiator_depth = 4;
  std::uint8_t responder_depth = 4;
  std::uint32_t qkey = default_qkey;
  /// With a GRH on InfiniBand too.
  bool global = false;
};

/// For tests that wait for the retries to run out: three tries of 1 ms.
constexpr QpSettings impatient{.timeout = 8, .retries = 2};

/// What two ends tell each other.
struct QpAddress {
  PortAddress port;
  std::uint32_t number = 0;
  std::uint32_t psn = 0;
};

/// The arguments of ibv_modify_qp.
struct QpChange {
  ibv_qp_attr attributes{};
  int mask = 0;
};

struct Request {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  std::vector<ibv_sge> local;
  Remote remote;
  unsigned flags = IBV_SEND_SIGNALED;
  std::uint64_t id = 0;
  /// As on the wire, or the key to invalidate.
  std::uint32_t immediate = 0;
  std::uint64_t compare_or_add = 0;
  std::uint64_t swap = 0;
};

class QueuePair {
 public:
  /// In RESET.
  explicit QueuePair(const Device& device, const QpShape& shape = {});

  ibv_qp* get() const { return qp_.get(); }
  ibv_qp* operator->() const { return get(); }
  std::uint32_t number() const { return qp_->qp_num; }
  QpAddress address() const { return {device_.address(), number(), first_psn}; }
  /// Where a message starts in a receive: after the GRH on UD.
  std::size_t headroom() const { return qp_->qp_type == IBV_QPT_UD ? grh_bytes : 0; }
  void destroy() { qp_.reset(); }

  /// The steps to RTS, each with just the attributes that this type needs.
  QpChange to_init(const QpSettings& settings = {}) const;
  QpChange to_rtr(const QpAddress& peer, const QpSettings& settings = {}) const;
  QpChange to_rts(const QpSettings& settings = {}) const;
  [[nodiscard]] int modify(QpChange change) const;
  /// A change of nothing but the state.
  void move_to(ibv_qp_state state, Caller caller = Caller::current()) const;
  /// From RESET to RTS. A UD QP's requests go to `peer` from now on.
  void connect(const QpAddress& peer, const QpSettings& settings = {});
  /// Sets where a UD QP's requests go.
  void aim(const ibv_ah_attr& path, std::uint32_t qp_number, std::uint32_t qkey = default_qkey);
  ibv_qp_attr query() const;
  ibv_qp_state state() const { return query().qp_state; }

  /// It points into `request`.
  ibv_send_wr work_request(const Request& request) const;
  [[nodiscard]] int try_post(const Request& request) const;
  void post(const Request& request, Caller caller = Caller::current()) const;
  /// All with one call.
  void post_chain(const std::vector<Request>& requests, Caller caller = Caller::current()) const;
  /// To the SRQ, if the QP has one.
  [[nodiscard]] int try_receive(std::vector<ibv_sge> segments, std::uint64_t id = 0) const;
  void receive(std::vector<ibv_sge> segments, std::uint64_t id = 0,
               Caller caller = Caller::current()) const;

  /// The next completion of each queue, whatever its status.
  ibv_wc sent(Caller caller = Caller::current()) const;
  ibv_wc received(Caller caller = Caller::current()) const;
  /// Posts, and gives the status of the next send completion.
  ibv_wc_status execute(const Request& request, Caller caller = Caller::current()) const;

  /// As granted.
  ibv_qp_cap capacity{};
  /// Just short of the wrap, so that most tests cross it.
  std::uint32_t first_psn = 0xfffffd;

 private:
  const Device& device_;
  Owned<ibv_cq> send_cq_, receive_cq_;
  std::vector<Owned<ibv_ah>> paths_;
  std::uint32_t peer_number_ = 0, peer_qkey_ = 0;
  Owned<ibv_qp> qp_;
};

void connect(QueuePair& one, QueuePair& other, const QpSettings& settings = {});

}  // namespace programs
