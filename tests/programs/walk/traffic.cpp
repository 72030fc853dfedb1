// The walk's calls that connect QPs and post to them, and the comparison after every call.
#include "programs/walk/walk.hpp"

namespace programs::walk {
namespace {

constexpr std::uint32_t no_qp = 0x7ffff0;

ibv_qp_state onwards(ibv_qp_state from) {
  if (from == IBV_QPS_ERR) return IBV_QPS_RESET;
  return from < IBV_QPS_RTS ? ibv_qp_state(from + 1) : IBV_QPS_RTS;
}

bool listens(const Object& qp) { return qp.state >= IBV_QPS_RTR && qp.state != IBV_QPS_ERR; }

}  // namespace

void Walk::modify_qp() {
  Object* qp =
      any(Kind::qp, [&](const Object& each) { return each.state != IBV_QPS_RTS || one_in(6); });
  if (qp == nullptr) return;
  const auto to = one_in(8) ? ibv_qp_state(below(IBV_QPS_ERR + 1)) : onwards(qp->state);
  const std::optional<Masks> masks = masks_of(qp->type, qp->state, to);
  // The model has no alternate paths.
  const int unmodelled = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
  const auto [required, optional] = masks.value_or(Masks{});
  int mask = required | (optional & ~unmodelled & static_cast<int>(random_()));
  if (one_in(8)) mask ^= (2 << below(20)) & ~(optional & unmodelled);
  const bool valid = masks && (mask & required) == required && (mask & ~(required | optional)) == 0;

  const auto partner = [&](const Object& each) { return &each != qp && each.type == qp->type; };
  const Object* peer =
      any(Kind::qp, [&](const Object& each) { return partner(each) && each.peer == qp->number; });
  if (peer == nullptr) {
    peer = any(Kind::qp, [&](const Object& each) { return partner(each) && !listens(each); });
  }
  ibv_qp_attr attributes{.qp_state = to,
                         .cur_qp_state = qp->state,
                         .path_mtu = IBV_MTU_1024,
                         .qkey = one_in(8) ? 1 : default_qkey,
                         .rq_psn = peer != nullptr ? peer->send_psn : 0,
                         .dest_qp_num = peer != nullptr ? peer->number : no_qp,
                         .qp_access_flags = any_access() & full_access,
                         .ah_attr = device_.path_to(device_.address()),
                         .en_sqd_async_notify = 1,
                         .max_rd_atomic = 1,
                         .max_dest_rd_atomic = 1,
                         .min_rnr_timer = 1,
                         .port_num = device_.port.number,
                         .timeout = 1};
  attributes.alt_ah_attr = attributes.ah_attr;
  attributes.alt_port_num = attributes.port_num;
  ASSERT_EQ(ibv_modify_qp(qp->as<ibv_qp>(), &attributes, mask | IBV_QP_STATE), valid ? 0 : EINVAL)
      << "type " << qp->type << " from " << qp->state << " to " << to << " with " << mask;
  if (!valid) return;
  if (to == IBV_QPS_RESET || to == IBV_QPS_INIT || to == IBV_QPS_RTS) qp->stage = to;
  if ((mask & IBV_QP_QKEY) != 0) qp->qkey = attributes.qkey;
  if ((mask & IBV_QP_ACCESS_FLAGS) != 0) qp->access = attributes.qp_access_flags;
  if ((mask & IBV_QP_DEST_QPN) != 0) qp->peer = attributes.dest_qp_num;
  if ((mask & IBV_QP_RQ_PSN) != 0) qp->receive_psn = attributes.rq_psn;
  if ((mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) != 0) {
    model_->events.emplace(IBV_EVENT_SQ_DRAINED, qp->handle);
  }
  model_->enter(*qp, to);
}

void Walk::query_qp() {
  const Object* qp = any(Kind::qp);
  if (qp == nullptr) return;
  ibv_qp_attr shown{};
  ibv_qp_init_attr shape{};
  must(ibv_query_qp(qp->as<ibv_qp>(), &shown, 2 * IBV_QP_DEST_QPN - 1, &shape));
  EXPECT_EQ(shown.qp_state, qp->state);
  if (!listens(*qp)) return;
  EXPECT_EQ(shown.sq_psn, qp->send_psn);
  if (qp->type == IBV_QPT_UD) {
    EXPECT_EQ(shown.qkey, qp->qkey);
  } else {
    EXPECT_EQ(shown.dest_qp_num, qp->peer);
  }
  if (qp->type == IBV_QPT_RC) {
    EXPECT_EQ(shown.rq_psn, qp->receive_psn);
    EXPECT_EQ(shown.qp_access_flags | IBV_ACCESS_LOCAL_WRITE, qp->access | IBV_ACCESS_LOCAL_WRITE);
  }
}

void Walk::post_receive() {
  Object* queue = any(Kind::count, [](const Object& each) {
    const bool has_own = each.kind == Kind::qp && !each.srq && each.state != IBV_QPS_RESET;
    return (has_own || each.kind == Kind::srq) && each.receives.size() < queue_depth;
  });
  const Object* region = queue != nullptr ? any_in(Kind::region, queue->pd) : nullptr;
  if (region == nullptr) return;
  // libmlx5 refuses receives until INIT, even in ERR.
  if (queue->kind == Kind::qp && queue->stage < IBV_QPS_INIT && is_model(device_, "mlx5")) return;
  const std::uint32_t length = 1 + (one_in(15) ? below(longest) : longest + grh_bytes);
  Receive receive{++last_id_, {any_address(*region, targets), length, region->lkey}};
  ibv_recv_wr request{.wr_id = receive.id, .sg_list = &receive.segment, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  must(queue->kind == Kind::srq ? ibv_post_srq_recv(queue->as<ibv_srq>(), &request, &refused)
                                : ibv_post_recv(queue->as<ibv_qp>(), &request, &refused));
  model_->post_receive(*queue, receive);
}

void Walk::post_send() {
  Object* qp = any(Kind::qp, [&](const Object& each) {
    if (each.state != IBV_QPS_RTS) return each.state > IBV_QPS_SQD && one_in(4);
    if (each.type != IBV_QPT_RC) return true;
    const Object* peer = model_->find_qp(each.peer);
    if (peer == nullptr || !listens(*peer)) return one_in(10);
    // The model has no duplicates and no gaps.
    return peer->peer == each.number && peer->receive_psn == each.send_psn;
  });
  if (qp == nullptr) return;
  // libmlx5 refuses sends until RTS, even in ERR.
  if (qp->stage != IBV_QPS_RTS && is_model(device_, "mlx5")) return;
  const bool datagram = qp->type == IBV_QPT_UD;
  const Object* peer = datagram ? any(Kind::qp, [&](auto& each) { return each.type == qp->type; })
                                : model_->find_qp(qp->peer);
  const Object* local = any_in(Kind::region, qp->pd);
  const Object* remote = any(Kind::count, [&](const Object& each) {
    return each.length != 0 && (peer == nullptr || each.pd == peer->pd || one_in(20));
  });
  if (local == nullptr || remote == nullptr) return;

  constexpr std::array opcodes{IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                               IBV_WR_ATOMIC_FETCH_AND_ADD};
  const ibv_wr_opcode opcode = opcodes[below(datagram ? 1 : qp->type == IBV_QPT_UC ? 2 : 4)];
  const bool atomic = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  const bool fetches = atomic || opcode == IBV_WR_RDMA_READ;
  ibv_sge segment{any_address(*local, fetches ? targets : sources), atomic ? 8 : 1 + below(longest),
                  local->lkey};
  const Request request{.opcode = opcode,
                        .local = {segment},
                        .remote = {any_address(*remote, fetches ? sources : targets), remote->rkey},
                        .id = ++last_id_,
                        .compare_or_add = random_()};
  ibv_send_wr work{.wr_id = request.id,
                   .sg_list = &segment,
                   .num_sge = 1,
                   .opcode = opcode,
                   .send_flags = IBV_SEND_SIGNALED};
  Owned<ibv_ah> path;
  if (datagram) {
    ibv_ah_attr address = device_.path_to(device_.address());
    path = own(ibv_create_ah(qp->pd->as<ibv_pd>(), &address));
    work.wr.ud = {path.get(), peer->number, default_qkey};
  } else if (atomic) {
    work.wr.atomic = {request.remote.address, request.compare_or_add, 0, request.remote.key};
  } else {
    work.wr.rdma = {request.remote.address, request.remote.key};
  }
  ibv_send_wr* refused = nullptr;
  must(ibv_post_send(qp->as<ibv_qp>(), &work, &refused));
  model_->post_send(*qp, request, datagram ? peer->number : qp->peer, default_qkey);
  // While the address handle lives.
  compare_consequences();
}

void Walk::bind_window() {
  Object* window = any(Kind::window);
  if (window == nullptr) return;
  Object* region = any(Kind::region, [&](const Object& each) { return each.pd == window->pd; });
  Object* qp = any(Kind::qp, [&](const Object& each) {
    return each.type != IBV_QPT_UD && each.state == IBV_QPS_RTS &&
           (each.pd == window->pd || one_in(4));
  });
  if (region == nullptr || qp == nullptr) return;
  const unsigned access = any_access() & full_access & ~IBV_ACCESS_LOCAL_WRITE;
  ibv_mw_bind request{++last_id_,
                      IBV_SEND_SIGNALED,
                      {region->as<ibv_mr>(), region->address, region->length, access}};
  must(ibv_bind_mw(qp->as<ibv_qp>(), window->as<ibv_mw>(), &request));
  model_->bind(*qp, request.wr_id, *window, *region, access);
}

void Walk::compare_consequences() {
  auto& expected = model_->completions;
  const auto poll_all = [&] {
    for (const Object& cq : model_->objects) {
      for (ibv_wc got{}; cq.kind == Kind::cq && ibv_poll_cq(cq.as<ibv_cq>(), 1, &got) == 1;) {
        ++statuses[got.status];
        const auto entry = expected.extract(got.wr_id);
        if (!entry) give_up("a surplus completion: " + testing::PrintToString(got.status));
        const Completion& wanted = entry.mapped();
        EXPECT_EQ(got.status, wanted.status);
        EXPECT_EQ(got.qp_num, wanted.qp);
        EXPECT_EQ(&cq, wanted.cq);
        EXPECT_EQ(got.byte_len, wanted.length.value_or(got.byte_len));
      }
    }
    return expected.empty() || testing::Test::HasFailure();
  };
  if (!eventually(poll_all)) {
    give_up("a completion is missing: " + testing::PrintToString(expected.begin()->second.status));
  }
  if (testing::Test::HasFailure()) return;
  while (!model_->events.empty() || device_.has_event(0ms)) {
    const ibv_async_event event = device_.next_event();
    events.insert(event.event_type);
    if (!model_->events.extract({event.event_type, event.element.qp})) {
      give_up("a surplus event: " + testing::PrintToString(event.event_type));
    }
  }
  EXPECT_EQ(std::memcmp(memory_.data(), model_->memory.data(), memory_.size()), 0);
}

}  // namespace programs::walk
