#include "programs/support/queue_pair.hpp"

namespace programs {

QueuePair::QueuePair(const Device& device, const QpShape& shape) : device_(device) {
  const auto cq_for = [&](ibv_cq* given, Owned<ibv_cq>& made, std::uint32_t entries) {
    if (given != nullptr) return given;
    made = device.create_cq(std::clamp(static_cast<int>(entries), 1, device.limits.max_cqe),
                            shape.channel);
    return made.get();
  };
  ibv_qp_init_attr attributes{
      .send_cq = cq_for(shape.send_cq, send_cq_, shape.capacity.max_send_wr),
      .recv_cq = cq_for(shape.receive_cq, receive_cq_, shape.capacity.max_recv_wr),
      .srq = shape.srq,
      .cap = shape.capacity,
      .qp_type = shape.type,
      .sq_sig_all = shape.signal_all};
  if (shape.srq != nullptr) attributes.cap.max_recv_wr = attributes.cap.max_recv_sge = 0;
  if (shape.operations == 0) {
    qp_ = own(ibv_create_qp(device.pd(), &attributes));
    capacity = attributes.cap;
    return;
  }
  ibv_qp_init_attr_ex extended{.send_cq = attributes.send_cq,
                               .recv_cq = attributes.recv_cq,
                               .srq = attributes.srq,
                               .cap = attributes.cap,
                               .qp_type = attributes.qp_type,
                               .sq_sig_all = attributes.sq_sig_all,
                               .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                               .pd = device.pd(),
                               .send_ops_flags = shape.operations};
  qp_ = own(ibv_create_qp_ex(device.context(), &extended));
  capacity = extended.cap;
}

QpChange QueuePair::to_init(const QpSettings& settings) const {
  const int own_part = qp_->qp_type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
  return {{.qp_state = IBV_QPS_INIT,
           .qkey = settings.qkey,
           .qp_access_flags = settings.access,
           .port_num = device_.port.number},
          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | own_part};
}

QpChange QueuePair::to_rtr(const QpAddress& peer, const QpSettings& settings) const {
  QpChange change{{.qp_state = IBV_QPS_RTR,
                   .path_mtu = settings.mtu.value_or(device_.query_port().active_mtu),
                   .rq_psn = peer.psn,
                   .dest_qp_num = peer.number,
                   .ah_attr = device_.path_to(peer.port, settings.global),
                   .max_dest_rd_atomic = settings.responder_depth,
                   .min_rnr_timer = settings.rnr_timer},
                  IBV_QP_STATE};
  if (qp_->qp_type == IBV_QPT_UD) return change;
  change.mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  if (qp_->qp_type == IBV_QPT_RC) change.mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  return change;
}

QpChange QueuePair::to_rts(const QpSettings& settings) const {
  QpChange change{{.qp_state = IBV_QPS_RTS,
                   .sq_psn = first_psn,
                   .max_rd_atomic = settings.initiator_depth,
                   .timeout = settings.timeout,
                   .retry_cnt = settings.retries,
                   .rnr_retry = settings.rnr_retries},
                  IBV_QP_STATE | IBV_QP_SQ_PSN};
  if (qp_->qp_type == IBV_QPT_RC) {
    change.mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  return change;
}

int QueuePair::modify(QpChange change) const {
  return ibv_modify_qp(get(), &change.attributes, change.mask);
}

void QueuePair::move_to(ibv_qp_state state, Caller caller) const {
  // libqedr knows no way to RESET but through ERR.
  if (state == IBV_QPS_RESET && qp_->state != state && device_.port.device.starts_with("qedr")) {
    move_to(IBV_QPS_ERR, caller);
  }
  must(modify({{.qp_state = state}, IBV_QP_STATE}), caller);
}

void QueuePair::connect(const QpAddress& peer, const QpSettings& settings) {
  must(modify(to_init(settings)));
  must(modify(to_rtr(peer, settings)));
  must(modify(to_rts(settings)));
  if (qp_->qp_type == IBV_QPT_UD) {
    aim(device_.path_to(peer.port, settings.global), peer.number, settings.qkey);
  }
}

void QueuePair::aim(const ibv_ah_attr& path, std::uint32_t qp_number, std::uint32_t qkey) {
  // Requests in flight may still use the earlier ones.
  paths_.push_back(device_.create_ah(path));
  peer_number_ = qp_number;
  peer_qkey_ = qkey;
}

ibv_qp_attr QueuePair::query() const {
  constexpr int everything = (IBV_QP_DEST_QPN << 1) - 1;
  ibv_qp_attr attributes{};
  ibv_qp_init_attr shape{};
  must(ibv_query_qp(get(), &attributes, everything, &shape));
  return attributes;
}

ibv_send_wr QueuePair::work_request(const Request& request) const {
  ibv_send_wr work{.wr_id = request.id,
                   .sg_list = const_cast<ibv_sge*>(request.local.data()),
                   .num_sge = static_cast<int>(request.local.size()),
                   .opcode = request.opcode,
                   .send_flags = request.flags};
  work.imm_data = request.immediate;
  if (qp_->qp_type == IBV_QPT_UD) {
    if (paths_.empty()) give_up("the UD QP is not aimed anywhere");
    work.wr.ud = {paths_.back().get(), peer_number_, peer_qkey_};
  } else if (request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
             request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    work.wr.atomic = {request.remote.address, request.compare_or_add, request.swap,
                      request.remote.key};
  } else {
    work.wr.rdma = {request.remote.address, request.remote.key};
  }
  return work;
}

int QueuePair::try_post(const Request& request) const {
  ibv_send_wr work = work_request(request);
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(get(), &work, &refused);
}

void QueuePair::post(const Request& request, Caller caller) const {
  must(try_post(request), caller);
}

void QueuePair::post_chain(const std::vector<Request>& requests, Caller caller) const {
  std::vector<ibv_send_wr> chain(requests.size());
  for (std::size_t at = 0; at < chain.size(); ++at) {
    chain[at] = work_request(requests[at]);
    if (at > 0) chain[at - 1].next = &chain[at];
  }
  ibv_send_wr* refused = nullptr;
  must(ibv_post_send(get(), chain.data(), &refused), caller);
}

int QueuePair::try_receive(std::vector<ibv_sge> segments, std::uint64_t id) const {
  ibv_recv_wr work{
      .wr_id = id, .sg_list = segments.data(), .num_sge = static_cast<int>(segments.size())};
  ibv_recv_wr* refused = nullptr;
  return qp_->srq != nullptr ? ibv_post_srq_recv(qp_->srq, &work, &refused)
                             : ibv_post_recv(get(), &work, &refused);
}

void QueuePair::receive(std::vector<ibv_sge> segments, std::uint64_t id, Caller caller) const {
  must(try_receive(std::move(segments), id), caller);
}

ibv_wc QueuePair::sent(Caller caller) const { return next_completion(qp_->send_cq, caller); }
ibv_wc QueuePair::received(Caller caller) const { return next_completion(qp_->recv_cq, caller); }

ibv_wc_status QueuePair::execute(const Request& request, Caller caller) const {
  post(request, caller);
  return sent(caller).status;
}

void connect(QueuePair& one, QueuePair& other, const QpSettings& settings) {
  one.connect(other.address(), settings);
  other.connect(one.address(), settings);
}

}  // namespace programs
