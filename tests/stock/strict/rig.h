/* Two connected RC QPs in one process, for programs that are run as `PROGRAM CASE wrong|right`. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (printf("line %d: %s fails\n", __LINE__, #condition), exit(1)))
/* Tests look for its name in backtraces. */
#define CASE(name) __attribute__((noinline)) static void name(bool wrong)

enum { SIZE = 8192, DEPTH = 32 };
enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };

struct end {
  struct ibv_qp* qp;
  struct ibv_cq* cq;
  struct ibv_mr* mr;
  unsigned char* bytes;
};

static struct ibv_context* context;
static struct ibv_pd* pd;
static struct ibv_comp_channel* channel;
static struct ibv_port_attr port;
static union ibv_gid gid;
static struct end a, b;

/* What a case may change before it connects. */
static struct {
  int cq_entries, read_depth, peer_read_depth, gid_index, retries;
  struct ibv_srq* srq;
  bool without_lid;
} settings = {.cq_entries = 2 * DEPTH, .read_depth = 4, .peer_read_depth = 4, .retries = 7};

static struct ibv_qp_init_attr shape_of(struct end* end, enum ibv_qp_type type) {
  return (struct ibv_qp_init_attr){.send_cq = end->cq,
                                   .recv_cq = end->cq,
                                   .srq = end == &b ? settings.srq : NULL,
                                   .cap = {DEPTH, DEPTH, 2, 2, 64},
                                   .qp_type = type};
}

/* Makes what the case has not made itself. */
static void open_end(struct end* end, enum ibv_qp_type type) {
  CHECK((end->bytes = aligned_alloc(4096, SIZE)));
  memset(end->bytes, end == &b ? 'b' : 'a', SIZE);
  CHECK((end->mr = ibv_reg_mr(pd, end->bytes, SIZE, ALL)));
  if (!end->cq) CHECK((end->cq = ibv_create_cq(context, settings.cq_entries, NULL, channel, 0)));
  struct ibv_qp_init_attr shape = shape_of(end, type);
  if (!end->qp) CHECK((end->qp = ibv_create_qp(pd, &shape)));
}

static void close_end(struct end* end) {
  if (end->qp) CHECK(ibv_destroy_qp(end->qp) == 0);
  if (end->cq) CHECK(ibv_destroy_cq(end->cq) == 0);
  if (end->mr) CHECK(ibv_dereg_mr(end->mr) == 0);
  free(end->bytes);
  *end = (struct end){0};
}

static struct ibv_ah_attr path(void) {
  return (struct ibv_ah_attr){
      .grh = {.dgid = gid, .sgid_index = settings.gid_index, .hop_limit = 1},
      .dlid = settings.without_lid ? 0 : port.lid,
      .is_global = 1,
      .port_num = 1};
}

/* 0, or the errno of the step to RTR. */
static int join(struct end* end, struct end* peer) {
  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT,
                           .qp_access_flags = ALL,
                           .port_num = 1,
                           .path_mtu = IBV_MTU_1024,
                           .dest_qp_num = peer->qp->qp_num,
                           .ah_attr = path(),
                           .max_rd_atomic = settings.read_depth,
                           .max_dest_rd_atomic = settings.peer_read_depth,
                           .min_rnr_timer = 12,
                           .timeout = 14,
                           .retry_cnt = settings.retries,
                           .rnr_retry = settings.retries};
  CHECK(!ibv_modify_qp(end->qp, &to,
                       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
  to.qp_state = IBV_QPS_RTR;
  int error = ibv_modify_qp(end->qp, &to,
                            IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  if (error) return error;
  to.qp_state = IBV_QPS_RTS;
  CHECK(!ibv_modify_qp(end->qp, &to,
                       IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
  return 0;
}

static void connect_ends(void) {
  open_end(&a, IBV_QPT_RC);
  open_end(&b, IBV_QPT_RC);
  printf("a=%#x b=%#x lkey=%#x rkey=%#x\n", a.qp->qp_num, b.qp->qp_num, a.mr->lkey, b.mr->rkey);
  CHECK(join(&a, &b) == 0 && join(&b, &a) == 0);
}

static struct ibv_sge part_of(const struct ibv_mr* mr, size_t offset, uint32_t length) {
  return (struct ibv_sge){(uintptr_t)mr->addr + offset, length, mr->lkey};
}

/* A signalled request, which reaches the start of the other end's buffer. */
static struct ibv_send_wr request(struct end* from, enum ibv_wr_opcode opcode, uint64_t id,
                                  struct ibv_sge* local) {
  const struct ibv_mr* remote = (from == &a ? &b : &a)->mr;
  return (struct ibv_send_wr){.wr_id = id,
                              .sg_list = local,
                              .num_sge = 1,
                              .opcode = opcode,
                              .send_flags = IBV_SEND_SIGNALED,
                              .wr.rdma = {(uintptr_t)remote->addr, remote->rkey}};
}

static void post_request(struct end* from, struct ibv_send_wr wr) {
  struct ibv_send_wr* bad;
  CHECK(ibv_post_send(from->qp, &wr, &bad) == 0);
}

static void post(struct end* from, enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge local) {
  post_request(from, request(from, opcode, id, &local));
}

static void receive(struct end* end, uint64_t id, struct ibv_sge local) {
  struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &local, .num_sge = 1}, *bad;
  CHECK((end->qp->srq ? ibv_post_srq_recv(end->qp->srq, &wr, &bad)
                      : ibv_post_recv(end->qp, &wr, &bad)) == 0);
}

static struct ibv_wc next(struct end* end) {
  struct ibv_wc wc;
  int found;
  while ((found = ibv_poll_cq(end->cq, 1, &wc)) == 0) continue;
  CHECK(found == 1);
  return wc;
}

static struct ibv_wc succeed(struct end* end) {
  struct ibv_wc wc = next(end);
  CHECK(wc.status == IBV_WC_SUCCESS);
  return wc;
}

static bool all_are(const unsigned char* bytes, size_t count, int value) {
  return bytes[0] == value && memcmp(bytes, bytes + 1, count - 1) == 0;
}

struct named_case {
  const char* name;
  void (*run)(bool wrong);
};
#define NAMED(name) \
  { #name, name }

static int run_case(const struct named_case* cases, char** arguments) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  struct ibv_device** devices = ibv_get_device_list(NULL);
  CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
  CHECK((pd = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
  CHECK(ibv_query_port(context, 1, &port) == 0 && ibv_query_gid(context, 1, 0, &gid) == 0);
  while (cases->name && strcmp(cases->name, arguments[1]) != 0) ++cases;
  CHECK(cases->name);
  cases->run(strcmp(arguments[2], "wrong") == 0);
  close_end(&a);
  close_end(&b);
  if (settings.srq) CHECK(ibv_destroy_srq(settings.srq) == 0);
  CHECK(ibv_destroy_comp_channel(channel) == 0 && ibv_dealloc_pd(pd) == 0);
  CHECK(ibv_close_device(context) == 0);
  return 0;
}
