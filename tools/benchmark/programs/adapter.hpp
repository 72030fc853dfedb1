// An adapter, as the benchmark's programs use it.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "timing.hpp"

namespace bench {

/// Its objects go with the process.
class Adapter {
 public:
  explicit Adapter(std::uint8_t port, int index = 0) : port_(port) {
    int count = 0;
    ibv_device** devices = ::ibv_get_device_list(&count);
    require(index < count, "ibv_get_device_list");
    ibv_context* context = ::ibv_open_device(devices[index]);
    require(context != nullptr, "ibv_open_device");
    ibv_port_attr attributes{};
    require(ibv_query_port(context, port, &attributes) == 0, "ibv_query_port");
    self_ = {.dlid = attributes.lid, .port_num = port};
    if (attributes.link_layer == IBV_LINK_LAYER_ETHERNET) {
      self_.is_global = 1;
      self_.grh.hop_limit = 1;
      require(::ibv_query_gid(context, port, 0, &self_.grh.dgid) == 0, "ibv_query_gid");
    }
    domain_ = ::ibv_alloc_pd(context);
    require(domain_ != nullptr, "ibv_alloc_pd");
    cq_ = cq(16);
  }

  [[nodiscard]] ibv_cq* cq(int entries) const {
    ibv_cq* made = ::ibv_create_cq(domain_->context, entries, nullptr, nullptr, 0);
    require(made != nullptr, "ibv_create_cq");
    return made;
  }

  [[nodiscard]] ibv_mr* region(char* start, std::size_t size) const {
    ibv_mr* made = ibv_reg_mr(domain_, start, size, IBV_ACCESS_LOCAL_WRITE | remote_access);
    require(made != nullptr, "ibv_reg_mr");
    return made;
  }

  [[nodiscard]] ibv_qp* qp(ibv_cq* send_cq, ibv_cq* receive_cq, std::uint32_t depth,
                           std::uint32_t segments = 1) const {
    ibv_qp_init_attr shape{.send_cq = send_cq,
                           .recv_cq = receive_cq,
                           .cap = {depth, depth, segments, 1, 0},
                           .qp_type = IBV_QPT_RC};
    ibv_qp* made = ::ibv_create_qp(domain_, &shape);
    require(made != nullptr, "ibv_create_qp");
    return made;
  }

  /// An RC QP that is ready to send to itself.
  [[nodiscard]] ibv_qp* connected_qp() const {
    ibv_qp* made = qp(cq_, cq_, 16);
    connect(made, made->qp_num);
    return made;
  }

  /// To a QP on the same port.
  void connect(ibv_qp* qp, std::uint32_t peer) const {
    ibv_qp_attr wanted{.path_mtu = IBV_MTU_1024,
                       .dest_qp_num = peer,
                       .qp_access_flags = remote_access,
                       .ah_attr = self_,
                       .max_rd_atomic = 1,
                       .max_dest_rd_atomic = 1,
                       .min_rnr_timer = 12,
                       .port_num = port_,
                       .timeout = 14,
                       .retry_cnt = 7,
                       .rnr_retry = 7};
    const auto enter = [&](ibv_qp_state state, int mask) {
      wanted.qp_state = state;
      errno = ::ibv_modify_qp(qp, &wanted, IBV_QP_STATE | mask);
      require(errno == 0, "ibv_modify_qp");
    };
    enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC);
  }

 private:
  static constexpr int remote_access = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

  std::uint8_t port_;
  ibv_ah_attr self_{};
  ibv_pd* domain_ = nullptr;
  ibv_cq* cq_ = nullptr;
};

}  // namespace bench
