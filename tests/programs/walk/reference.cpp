#include "programs/walk/reference.hpp"

namespace programs::walk {
namespace {

constexpr unsigned remote_access = full_access & ~IBV_ACCESS_LOCAL_WRITE;

unsigned access_for(ibv_wr_opcode opcode) {
  if (opcode == IBV_WR_RDMA_WRITE) return IBV_ACCESS_REMOTE_WRITE;
  return opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
}

}  // namespace

std::optional<Masks> masks_of(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  const auto pick = [type](int ud, int connected, int only_rc = 0) {
    return type == IBV_QPT_UD ? ud : connected | (type == IBV_QPT_RC ? only_rc : 0);
  };
  const auto is = [&](ibv_qp_state start, ibv_qp_state end) { return from == start && to == end; };
  const int keys = IBV_QP_PKEY_INDEX | IBV_QP_QKEY;
  const int responding = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  const int requesting =
      IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  const int paths = IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE;
  const int own_key = pick(IBV_QP_QKEY, IBV_QP_ACCESS_FLAGS);
  const int placement = IBV_QP_PKEY_INDEX | IBV_QP_PORT | own_key;
  const int live = IBV_QP_CUR_STATE | own_key | pick(0, paths, IBV_QP_MIN_RNR_TIMER);

  if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return Masks{};
  if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Masks{placement};
  if (is(IBV_QPS_INIT, IBV_QPS_INIT)) return Masks{0, placement};
  if (is(IBV_QPS_INIT, IBV_QPS_RTR)) {
    return Masks{pick(0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, responding),
                 IBV_QP_PKEY_INDEX | own_key | pick(0, IBV_QP_ALT_PATH)};
  }
  if (is(IBV_QPS_RTR, IBV_QPS_RTS)) return Masks{IBV_QP_SQ_PSN | pick(0, 0, requesting), live};
  if (is(IBV_QPS_RTS, IBV_QPS_RTS) || is(IBV_QPS_SQD, IBV_QPS_RTS)) return Masks{0, live};
  if (is(IBV_QPS_RTS, IBV_QPS_SQD)) return Masks{0, IBV_QP_EN_SQD_ASYNC_NOTIFY};
  if (is(IBV_QPS_SQD, IBV_QPS_SQD)) {
    return Masks{0, pick(keys, IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS | IBV_QP_AV | paths,
                         IBV_QP_PORT | requesting | responding)};
  }
  if (is(IBV_QPS_SQE, IBV_QPS_RTS)) return Masks{0, IBV_QP_CUR_STATE | own_key};
  return std::nullopt;
}

bool Reference::in_use(const Object& object) const {
  for (const Object& user : objects) {
    for (const Object* used : {user.pd, user.xrcd, user.channel, user.send_cq, user.receive_cq,
                               user.srq, user.region, user.qp}) {
      if (used == &object) return true;
    }
  }
  return !object.groups.empty();
}

Object* Reference::find_qp(std::uint32_t number) {
  for (Object& object : objects) {
    if (object.kind == Kind::qp && object.number == number) return &object;
  }
  return nullptr;
}

std::uint8_t* Reference::at(std::uint64_t address) {
  return &memory.at(address - reinterpret_cast<std::uintptr_t>(base_));
}

bool Reference::allows(const Object* pd, const ibv_sge& range, unsigned access) const {
  const bool remote = (access & remote_access) != 0;
  return std::ranges::any_of(objects, [&](const Object& key) {
    return (key.kind == Kind::region || (remote && key.region != nullptr)) &&
           (remote ? key.rkey : key.lkey) == range.lkey && key.pd == pd &&
           (key.access & access) == access && range.addr >= key.address &&
           range.addr + range.length <= key.address + key.length;
  });
}

void Reference::enter(Object& qp, ibv_qp_state state) {
  if (state == IBV_QPS_ERR) {
    for (const Receive& receive : qp.receives) {
      completions[receive.id] = {qp.receive_cq, IBV_WC_WR_FLUSH_ERR, qp.number};
    }
    if (qp.srq != nullptr && qp.state != state) {
      events.emplace(IBV_EVENT_QP_LAST_WQE_REACHED, qp.handle);
    }
  }
  if (state == IBV_QPS_ERR || state == IBV_QPS_RESET) qp.receives.clear();
  if (state == IBV_QPS_RESET) {
    qp.peer = qp.send_psn = qp.receive_psn = 0;
    qp.established = false;
  }
  qp.state = state;
}

void Reference::post_receive(Object& queue, const Receive& receive) {
  queue.receives.push_back(receive);
  if (queue.state == IBV_QPS_ERR) enter(queue, IBV_QPS_ERR);
}

void Reference::complete_send(Object& qp, std::uint64_t id, ibv_wc_status status) {
  completions[id] = {qp.send_cq, status, qp.number};
  if (status != IBV_WC_SUCCESS && qp.state == IBV_QPS_RTS) {
    enter(qp, qp.type == IBV_QPT_RC ? IBV_QPS_ERR : IBV_QPS_SQE);
  }
}

void Reference::bind(Object& qp, std::uint64_t id, Object& window, Object& region,
                     unsigned access) {
  const bool writes = (access & ~IBV_ACCESS_REMOTE_READ) != 0;
  const unsigned needed = IBV_ACCESS_MW_BIND | (writes ? unsigned{IBV_ACCESS_LOCAL_WRITE} : 0U);
  if (qp.pd != window.pd || (region.access & needed) != needed) {
    return complete_send(qp, id, IBV_WC_MW_BIND_ERR);
  }
  window.region = &region;
  window.rkey = window.as<ibv_mw>()->rkey;
  window.address = region.address;
  window.length = region.length;
  window.access = access;
  complete_send(qp, id, IBV_WC_SUCCESS);
}

/// Gives what a reliable sender learns.
ibv_wc_status Reference::deliver(Object& qp, const ibv_sge& source) {
  Object& queue = qp.srq != nullptr ? *qp.srq : qp;
  if (queue.receives.empty()) return IBV_WC_RNR_RETRY_EXC_ERR;
  const auto [id, target] = queue.receives.front();
  queue.receives.pop_front();
  if (queue.receives.size() < queue.limit) {
    events.emplace(IBV_EVENT_SRQ_LIMIT_REACHED, queue.handle);
    queue.limit = 0;
  }
  const std::uint32_t headroom = qp.type == IBV_QPT_UD ? grh_bytes : 0;
  const std::uint32_t length = headroom + source.length;
  if (length > target.length || !allows(queue.pd, target, IBV_ACCESS_LOCAL_WRITE)) {
    const bool too_long = length > target.length;
    completions[id] = {qp.receive_cq, too_long ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR,
                       qp.number};
    enter(qp, IBV_QPS_ERR);
    return too_long ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
  }
  // The model does not say what a GRH holds.
  std::memcpy(at(target.addr), base_ + (at(target.addr) - memory.data()), headroom);
  std::memcpy(at(target.addr + headroom), at(source.addr), source.length);
  completions[id] = {qp.receive_cq, IBV_WC_SUCCESS, qp.number, length};
  return IBV_WC_SUCCESS;
}

ibv_wc_status Reference::respond(Object& qp, const Request& request) {
  const ibv_sge& local = request.local.front();
  if (qp.type != IBV_QPT_UD && !std::exchange(qp.established, true) && qp.state == IBV_QPS_RTR) {
    events.emplace(IBV_EVENT_COMM_EST, qp.handle);
  }
  if (request.opcode == IBV_WR_SEND) return deliver(qp, local);
  const unsigned access = access_for(request.opcode);
  const bool enabled = (qp.access & access) != 0;
  if (enabled &&
      allows(qp.pd, {request.remote.address, local.length, request.remote.key}, access)) {
    if (request.opcode == IBV_WR_RDMA_WRITE) {
      std::memcpy(at(request.remote.address), at(local.addr), local.length);
    }
    return IBV_WC_SUCCESS;
  }
  if (qp.type == IBV_QPT_RC) {
    events.emplace(enabled ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR, qp.handle);
    enter(qp, IBV_QPS_ERR);
  }
  return enabled ? IBV_WC_REM_ACCESS_ERR : IBV_WC_REM_INV_REQ_ERR;
}

void Reference::post_send(Object& qp, const Request& request, std::uint32_t to,
                          std::uint32_t qkey) {
  const ibv_sge& local = request.local.front();
  const bool fetches = request.opcode != IBV_WR_SEND && request.opcode != IBV_WR_RDMA_WRITE;
  if (qp.state != IBV_QPS_RTS) return complete_send(qp, request.id, IBV_WC_WR_FLUSH_ERR);
  if (!fetches && !allows(qp.pd, local, 0)) {
    return complete_send(qp, request.id, IBV_WC_LOC_PROT_ERR);
  }
  ++qp.send_psn;
  Object* peer = find_qp(to);
  const bool heard = peer != nullptr && peer->type == qp.type && peer->state >= IBV_QPS_RTR &&
                     peer->state != IBV_QPS_ERR && (qp.type != IBV_QPT_UD || peer->qkey == qkey);
  ibv_wc_status status = heard ? respond(*peer, request) : IBV_WC_RETRY_EXC_ERR;
  if (status == IBV_WC_SUCCESS) ++peer->receive_psn;
  if (status == IBV_WC_SUCCESS && fetches) {
    std::uint8_t* remote = at(request.remote.address);
    const std::vector original(remote, remote + local.length);
    if (request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      *reinterpret_cast<std::uint64_t*>(remote) += request.compare_or_add;
    }
    if (allows(qp.pd, local, IBV_ACCESS_LOCAL_WRITE)) {
      std::ranges::copy(original, at(local.addr));
    } else {
      status = IBV_WC_LOC_PROT_ERR;
    }
  }
  complete_send(qp, request.id, qp.type == IBV_QPT_RC ? status : IBV_WC_SUCCESS);
}

}  // namespace programs::walk
