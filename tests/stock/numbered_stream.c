/* numbered_stream FROM TO: RC sends from one device to another, each filled with its number, until
 * standard input ends. It checks every byte, and prints the count for each line that it is given.
 */
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WORDS = 1024, WINDOW = 8 };

struct end {
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  struct ibv_mr* mr;
  uint16_t lid;
  uint64_t slots[WINDOW][WORDS];
};

static void require(int holds, const char* what) {
  if (holds) return;
  printf("failed: %s\n", what);
  exit(1);
}

static void open_end(struct end* end, const char* name) {
  struct ibv_device** device = ibv_get_device_list(NULL);
  while (*device != NULL && strcmp(ibv_get_device_name(*device), name) != 0) ++device;
  require(*device != NULL, name);
  struct ibv_context* context = ibv_open_device(*device);
  struct ibv_pd* pd = ibv_alloc_pd(context);
  struct ibv_port_attr port;
  require(ibv_query_port(context, 1, &port) == 0, "query the port");
  end->lid = port.lid;
  end->mr = ibv_reg_mr(pd, end->slots, sizeof end->slots, IBV_ACCESS_LOCAL_WRITE);
  end->cq = ibv_create_cq(context, WINDOW, NULL, NULL, 0);
  struct ibv_qp_init_attr shape = {.send_cq = end->cq,
                                   .recv_cq = end->cq,
                                   .cap = {WINDOW, WINDOW, 1, 1, 0},
                                   .qp_type = IBV_QPT_RC,
                                   .sq_sig_all = 1};
  end->qp = ibv_create_qp(pd, &shape);
  require(end->mr != NULL && end->qp != NULL, "create the QP");
}

/* Its retries last 8 s, for a subnet manager on a busy machine. */
static void connect_end(struct end* end, const struct end* peer) {
  const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                       IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                           IBV_QP_MAX_QP_RD_ATOMIC};
  struct ibv_qp_attr attributes = {.port_num = 1,
                                   .path_mtu = IBV_MTU_2048,
                                   .dest_qp_num = peer->qp->qp_num,
                                   .ah_attr = {.dlid = peer->lid, .port_num = 1},
                                   .timeout = 18,
                                   .retry_cnt = 7};
  for (int step = 0; step < 3; ++step) {
    attributes.qp_state = IBV_QPS_INIT + step;
    require(ibv_modify_qp(end->qp, &attributes, IBV_QP_STATE | masks[step]) == 0, "connect");
  }
}

static void complete(struct end* end) {
  struct ibv_wc completion;
  while (ibv_poll_cq(end->cq, 1, &completion) == 0) usleep(1000);
  require(completion.status == IBV_WC_SUCCESS, ibv_wc_status_str(completion.status));
}

static void send_window(struct end* from, struct end* to, uint64_t first) {
  for (int slot = 0; slot < WINDOW; ++slot) {
    for (int word = 0; word < WORDS; ++word)
      from->slots[slot][word] = (first + slot) * WORDS + word;
    struct ibv_sge in = {(uintptr_t)to->slots[slot], sizeof to->slots[0], to->mr->lkey};
    struct ibv_sge out = {(uintptr_t)from->slots[slot], sizeof from->slots[0], from->mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &in, .num_sge = 1}, *bad_receive;
    struct ibv_send_wr send = {.sg_list = &out, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
    require(ibv_post_recv(to->qp, &receive, &bad_receive) == 0, "post a receive");
    require(ibv_post_send(from->qp, &send, &bad_send) == 0, "post a send");
  }
  for (int slot = 0; slot < WINDOW; ++slot) {
    complete(from);
    complete(to);
  }
  require(memcmp(from->slots, to->slots, sizeof to->slots) == 0, "the bytes are those sent");
}

int main(int count, char** arguments) {
  static struct end from, to;
  require(count == 3, "two device names");
  open_end(&from, arguments[1]);
  open_end(&to, arguments[2]);
  connect_end(&from, &to);
  connect_end(&to, &from);
  struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  for (uint64_t sent = 0;;) {
    /* So that a count is of messages that left after its line came. */
    const int asked = poll(&input, 1, 1);
    send_window(&from, &to, sent);
    sent += WINDOW;
    if (!asked) continue;
    char letter;
    const ssize_t more = read(STDIN_FILENO, &letter, 1);
    printf("%llu messages arrived\n", (unsigned long long)sent);
    fflush(stdout);
    if (more <= 0) return 0;
  }
}
