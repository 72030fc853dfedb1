// An ordinary verbs program in two processes. It loads libibverbs by name, so that softhca starts,
// and can say what is wrong, on a machine without it.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>

#include "base/bytes.hpp"
#include "base/system.hpp"
#include "cli/commands.hpp"
#include "cli/doctor.hpp"

#define SOFTHCA_VERB(name) (reinterpret_cast<decltype(&::name)>(::dlsym(RTLD_DEFAULT, #name)))

namespace softhca::cli {
namespace {

constexpr unsigned patience_seconds = 30;
/// Of each of three parts of the buffer: written, read and sent.
constexpr std::uint32_t part_size = 64 * 1024;
constexpr unsigned all_access =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

/// What the two ends tell each other.
struct PeerInfo {
  std::uint64_t address = 0;
  std::uint32_t key = 0, qp = 0;
  std::uint16_t lid = 0;
  ibv_gid gid{};
};

/// The process's end gives it all back.
struct End {
  ibv_cq* cq = nullptr;
  ibv_qp* qp = nullptr;
  ibv_mr* region = nullptr;
  PeerInfo info;
};

Outcome<> succeeded(bool success, const char* verb, int error = errno) {
  if (success) return {};
  return complain(std::string(verb) + " failed: " + std::strerror(error));
}

Outcome<> returned(int error, const char* verb) { return succeeded(error == 0, verb, error); }

Outcome<End> open_end(std::byte* buffer) {
  if (::dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    return complain(printable(::dlerror()));
  }
  ibv_device** devices = SOFTHCA_VERB(ibv_get_device_list)(nullptr);
  if (devices == nullptr || devices[0] == nullptr) return complain("rdma-core finds no device");
  ibv_context* context = SOFTHCA_VERB(ibv_open_device)(devices[0]);
  SOFTHCA_TRY(succeeded(context != nullptr, "ibv_open_device"));
  ibv_pd* domain = SOFTHCA_VERB(ibv_alloc_pd)(context);
  SOFTHCA_TRY(succeeded(domain != nullptr, "ibv_alloc_pd"));
  End end;
  end.region = SOFTHCA_VERB(ibv_reg_mr)(domain, buffer, std::size_t{3} * part_size, all_access);
  SOFTHCA_TRY(succeeded(end.region != nullptr, "ibv_reg_mr"));
  end.cq = SOFTHCA_VERB(ibv_create_cq)(context, 8, nullptr, nullptr, 0);
  SOFTHCA_TRY(succeeded(end.cq != nullptr, "ibv_create_cq"));
  ibv_qp_init_attr shape{
      .send_cq = end.cq, .recv_cq = end.cq, .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC};
  end.qp = SOFTHCA_VERB(ibv_create_qp)(domain, &shape);
  SOFTHCA_TRY(succeeded(end.qp != nullptr, "ibv_create_qp"));

  ibv_port_attr port{};
  SOFTHCA_TRY(returned(
      SOFTHCA_VERB(ibv_query_port)(context, 1, reinterpret_cast<_compat_ibv_port_attr*>(&port)),
      "ibv_query_port"));
  end.info = {address_of(buffer), end.region->rkey, end.qp->qp_num, port.lid};
  SOFTHCA_TRY(succeeded(SOFTHCA_VERB(ibv_query_gid)(context, 1, 0, &end.info.gid) == 0,
                        "ibv_query_gid", EINVAL));
  return end;
}

Outcome<> connect(const End& end, const PeerInfo& peer) {
  ibv_qp_attr wanted{.path_mtu = IBV_MTU_1024,
                     .dest_qp_num = peer.qp,
                     .qp_access_flags = all_access,
                     .ah_attr = {.grh = {.dgid = peer.gid, .hop_limit = 1},
                                 .dlid = peer.lid,
                                 .is_global = 1,
                                 .port_num = 1},
                     .max_rd_atomic = 1,
                     .max_dest_rd_atomic = 1,
                     .min_rnr_timer = 12,
                     .port_num = 1,
                     .timeout = 14,
                     .retry_cnt = 7,
                     .rnr_retry = 7};
  const std::array<std::pair<ibv_qp_state, int>, 3> steps{{
      {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
      {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
      {IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                        IBV_QP_MAX_QP_RD_ATOMIC},
  }};
  for (const auto& [state, mask] : steps) {
    wanted.qp_state = state;
    SOFTHCA_TRY(returned(SOFTHCA_VERB(ibv_modify_qp)(end.qp, &wanted, IBV_QP_STATE | mask),
                         "ibv_modify_qp"));
  }
  return {};
}

ibv_sge part_of(const End& end, std::uint64_t part) {
  return {end.info.address + part * part_size, part_size, end.region->lkey};
}

Outcome<> await_completion(const End& end) {
  ibv_wc completion{};
  while (ibv_poll_cq(end.cq, 1, &completion) == 0) ::usleep(100);
  if (completion.status == IBV_WC_SUCCESS) return {};
  return complain(std::string("a request failed: ") +
                  SOFTHCA_VERB(ibv_wc_status_str)(completion.status));
}

/// Also waits for the peer to get as far.
Outcome<PeerInfo> swap_info(int socket, PeerInfo info) {
  if (::send(socket, &info, sizeof info, MSG_NOSIGNAL) > 0 &&
      ::recv(socket, &info, sizeof info, 0) > 0) {
    return info;
  }
  return complain("");
}

/// The active end writes part 0, reads part 1 and sends part 2.
Outcome<> exchange(int socket, bool active) {
  constexpr std::byte of_active{0xa5}, of_passive{0x3c};
  Bytes buffer(std::size_t{3} * part_size, active ? of_active : of_passive);
  SOFTHCA_LET(end, open_end(buffer.data()));
  SOFTHCA_LET(peer, swap_info(socket, end.info));
  SOFTHCA_TRY(connect(end, peer));
  ibv_sge place = part_of(end, 2);
  ibv_recv_wr receive{.sg_list = &place, .num_sge = 1};
  ibv_recv_wr* bad_receive = nullptr;
  SOFTHCA_TRY(returned(ibv_post_recv(end.qp, &receive, &bad_receive), "ibv_post_recv"));
  SOFTHCA_TRY(swap_info(socket, end.info));

  constexpr std::array opcodes{IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};
  for (std::uint64_t part = 0; active && part < opcodes.size(); ++part) {
    place = part_of(end, part);
    ibv_send_wr request{
        .sg_list = &place, .num_sge = 1, .opcode = opcodes[part], .send_flags = IBV_SEND_SIGNALED};
    request.wr.rdma = {peer.address + part * part_size, peer.key};
    ibv_send_wr* bad_request = nullptr;
    SOFTHCA_TRY(returned(ibv_post_send(end.qp, &request, &bad_request), "ibv_post_send"));
    SOFTHCA_TRY(await_completion(end));
  }
  SOFTHCA_TRY(swap_info(socket, end.info));
  if (!active) SOFTHCA_TRY(await_completion(end));

  Bytes expected(buffer.size(), of_active);
  std::fill_n(expected.begin() + part_size, part_size, of_passive);
  const bool right = buffer == expected;
  SOFTHCA_TRY(returned(SOFTHCA_VERB(ibv_dereg_mr)(end.region), "ibv_dereg_mr"));
  return right ? Outcome<>{} : complain("the bytes that arrived are wrong");
}

}  // namespace

int self_test() {
  std::array<int, 2> sockets{};
  const pid_t child = ::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) == 0 ? ::fork() : -1;
  if (child < 0) return fail(cannot("start", "a second process").value());
  ::alarm(patience_seconds);
  ::close(sockets[child == 0 ? 0 : 1]);
  const int socket = sockets[child == 0 ? 1 : 0];
  const Outcome<> outcome = exchange(socket, child != 0);
  // Without words: the peer has gone, and has said why.
  if (!outcome && !outcome.error().text.empty()) fail(outcome.error());
  ::close(socket);
  int status = 0;
  if (child != 0) ::waitpid(child, &status, 0);
  return outcome && status == 0 ? 0 : exit_failure;
}

}  // namespace softhca::cli
