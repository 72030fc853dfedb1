// SRD through stock libefa, between the first two devices. Each word on the command line is a
// scenario, which prints what it has seen.
#include <infiniband/efadv.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { QKEY = 0x1234, SIZE = 1 << 18, DEPTH = 16 };

struct end {
  struct ibv_context* context;
  struct ibv_pd* pd;
  struct ibv_comp_channel* channel;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  struct ibv_qp_ex* posts;
  /// libefa's own calls, which softhca replaces at the QP's next command.
  struct ibv_qp_ex unhooked;
  struct ibv_mr* mr;
  struct ibv_ah* ah;
  unsigned char* bytes;
} a, b;

/// The size of the first end's CQ, if that is to be an extended one.
static int extended_entries;
static struct ibv_cq_ex* extended;

static void open_end(struct end* end, int index, int rnr_retry) {
  MUST(end->context = ibv_open_device(ibv_get_device_list(NULL)[index]));
  MUST(end->pd = ibv_alloc_pd(end->context));
  MUST(end->channel = ibv_create_comp_channel(end->context));
  if (end == &a && extended_entries != 0) {
    MUST(extended =
             ibv_create_cq_ex(end->context, &(struct ibv_cq_init_attr_ex){extended_entries}));
    end->cq = ibv_cq_ex_to_cq(extended);
  } else {
    MUST(end->cq = ibv_create_cq(end->context, 2 * DEPTH, NULL, end->channel, 0));
  }
  end->bytes = calloc(1, SIZE);
  MUST(end->mr =
           ibv_reg_mr(end->pd, end->bytes, SIZE,
                      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE));
  struct ibv_qp_init_attr_ex shape = {
      .send_cq = end->cq,
      .recv_cq = end->cq,
      .cap = {DEPTH, DEPTH, 2, 3, 32},
      .qp_type = IBV_QPT_DRIVER,
      .sq_sig_all = 1,
      .pd = end->pd,
      .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
      .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ};
#ifdef WITH_WRITES
  shape.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
#endif
  struct efadv_qp_init_attr srd = {.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD};
  MUST(end->qp = efadv_create_qp_ex(end->context, &shape, &srd, sizeof srd));
  end->posts = ibv_qp_to_qp_ex(end->qp);
  end->unhooked = *end->posts;
  struct ibv_qp_attr step = {
      .qp_state = IBV_QPS_INIT, .qkey = QKEY, .port_num = 1, .rnr_retry = rnr_retry};
  MUST(
      !ibv_modify_qp(end->qp, &step, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
  step.qp_state = IBV_QPS_RTR;
  MUST(!ibv_modify_qp(end->qp, &step, IBV_QP_STATE));
  step.qp_state = IBV_QPS_RTS;
  MUST(!ibv_modify_qp(end->qp, &step, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY));
}

static struct ibv_ah* ah_for(struct end* from, struct end* to) {
  struct ibv_ah_attr address = {.is_global = 1, .port_num = 1};
  MUST(!ibv_query_gid(to->context, 1, 0, &address.grh.dgid));
  struct ibv_ah* ah = ibv_create_ah(from->pd, &address);
  MUST(ah);
  return ah;
}

static int number_of(struct ibv_ah* ah) {
  struct efadv_ah_attr found;
  MUST(!efadv_query_ah(ah, &found, sizeof found));
  return found.ahn;
}

static void open_both(int rnr_retry) {
  open_end(&a, 0, rnr_retry);
  open_end(&b, 1, rnr_retry);
  a.ah = ah_for(&a, &b);
}

static void post_receive(int offset, int length) {
  struct ibv_sge room = {(uintptr_t)b.bytes + offset, length, b.mr->lkey};
  struct ibv_recv_wr request = {.wr_id = offset, .sg_list = &room, .num_sge = 1}, *bad;
  MUST(!ibv_post_recv(b.qp, &request, &bad));
}

static void start(uint64_t id) {
  ibv_wr_start(a.posts);
  a.posts->wr_id = id;
}

static void finish(uint32_t qp, uint32_t lkey, int offset, int length) {
  ibv_wr_set_ud_addr(a.posts, a.ah, qp, QKEY);
  ibv_wr_set_sge(a.posts, lkey, (uintptr_t)a.bytes + offset, length);
  MUST(!ibv_wr_complete(a.posts));
}

static void post_send(uint32_t qp, uint32_t lkey, int offset, int length) {
  start(offset);
  ibv_wr_send(a.posts);
  finish(qp, lkey, offset, length);
}

static void post_read(uint32_t rkey) {
  start(0);
  ibv_wr_rdma_read(a.posts, rkey, (uintptr_t)b.bytes);
  finish(b.qp->qp_num, a.mr->lkey, 0, SIZE);
}

static struct ibv_wc next(struct end* end) {
  struct ibv_wc completion;
  int polled;
  while ((polled = ibv_poll_cq(end->cq, 1, &completion)) == 0) {
  }
  MUST(polled == 1);
  return completion;
}

static void show(const char* what, struct end* end) {
  const struct ibv_wc completion = next(end);
  printf("%s: %d %d\n", what, completion.status, completion.vendor_err);
}

static void statuses(void) {
  open_both(1);
  const uint32_t qp = b.qp->qp_num, lkey = a.mr->lkey;
  post_send(qp, lkey, 0, 8), show("no receive", &a);
  post_send(qp, lkey + 0x4000, 0, 8), show("lkey", &a);
  post_send(qp, lkey, 0, 8929), show("too long", &a);
  post_send(0x7777, lkey, 0, 8), show("no QP", &a);
  post_receive(0, 4);
  post_send(qp, lkey, 0, 8), show("short receive", &a), show("its receiver", &b);
  post_read(b.mr->rkey), show("unknown peer", &a);
  b.ah = ah_for(&b, &a);
  post_read(b.mr->rkey + 0x4000), show("rkey", &a);
  for (int i = 0; i < SIZE; ++i) b.bytes[i] = i % 251;
  post_read(b.mr->rkey), show("read", &a);
  MUST(!memcmp(a.bytes, b.bytes, SIZE));
}

/// A receive names its sender by the receiver's own handle, of which a PD has one for each GID.
static void handles(void) {
  open_both(7);
  post_receive(0, 8), post_send(b.qp->qp_num, a.mr->lkey, 0, 8), next(&a);
  MUST(next(&b).slid == 0xffff);
  struct ibv_ah *first = ah_for(&b, &a), *second = ah_for(&b, &a);
  MUST(number_of(first) == number_of(second) && number_of(ah_for(&b, &b)) != number_of(first));
  MUST(!ibv_destroy_ah(first));
  post_receive(0, 8), post_send(b.qp->qp_num, a.mr->lkey, 0, 8), next(&a);
  const struct ibv_wc known = next(&b);
  MUST(known.slid == number_of(second) && known.src_qp == a.qp->qp_num);
  puts("handles: correct");
}

/// Inline data waits for a late receive, whose completion wakes a sleeper.
static void events(void) {
  open_both(7);
  char text[] = "thirty-two bytes of inline data";
  start(1);
  ibv_wr_send(a.posts);
  ibv_wr_set_ud_addr(a.posts, a.ah, b.qp->qp_num, QKEY);
  ibv_wr_set_inline_data(a.posts, text, sizeof text);
  MUST(!ibv_wr_complete(a.posts));
  MUST(!ibv_req_notify_cq(b.cq, 0));
  post_receive(0, 64);
  MUST(poll(&(struct pollfd){b.channel->fd, POLLIN}, 1, 20000) == 1);
  MUST(next(&b).byte_len == sizeof text && !strcmp((char*)b.bytes, text));
  puts("events: correct");
}

static void order(void) {
  open_both(7);
  for (int i = 0; i < 8; ++i) a.bytes[i] = '0' + i, post_receive(i, 1);
  for (int i = 0; i < 8; ++i) post_send(b.qp->qp_num, a.mr->lkey, i, 1);
  printf("completed ");
  for (int i = 0; i < 8; ++i) printf("%d", (int)next(&a).wr_id);
  for (int i = 0; i < 8; ++i) next(&b);
  printf(" arrived %s\n", b.bytes);
}

static void writes(void) {
  open_both(7);
  b.ah = ah_for(&b, &a);
  for (int i = 0; i < SIZE; ++i) a.bytes[i] = i % 251;
  post_receive(0, 0);
  start(1);
  ibv_wr_rdma_write_imm(a.posts, b.mr->rkey, (uintptr_t)b.bytes, htobe32(7));
  finish(b.qp->qp_num, a.mr->lkey, 0, SIZE);
  MUST(next(&a).opcode == IBV_WC_RDMA_WRITE);
  const struct ibv_wc arrived = next(&b);
  MUST(arrived.opcode == IBV_WC_RECV_RDMA_WITH_IMM && arrived.byte_len == SIZE);
  MUST(be32toh(arrived.imm_data) == 7 && !memcmp(a.bytes, b.bytes, SIZE));
  puts("writes: correct");
}

static void send_and_receive(void) {
  post_receive(0, 8), post_send(b.qp->qp_num, a.mr->lkey, 0, 8), next(&b);
}

/// One poll reads many laps of a CQ that is always full. Then one completion is too many.
static void overrun(void) {
  extended_entries = 4;
  open_both(7);
  for (int i = 0; i < 4; ++i) send_and_receive();
  MUST(!ibv_start_poll(extended, &(struct ibv_poll_cq_attr){0}));
  for (int i = 0; i < 40; ++i) {
    send_and_receive();
    MUST(!ibv_next_poll(extended) && extended->status == IBV_WC_SUCCESS);
  }
  ibv_end_poll(extended);
  send_and_receive();
  puts("full"), fflush(stdout);
  send_and_receive();
  pause();
}

static void unpolled_overrun(void) {
  extended_entries = 4;
  open_both(7);
  for (int i = 0; i < 5; ++i) send_and_receive();
  puts("full"), fflush(stdout);
  ibv_start_poll(extended, &(struct ibv_poll_cq_attr){0});
  pause();
}

/// As libfabric's: no hook hears the send, and the QP goes without waiting for it.
static void farewell(void) {
  open_both(7);
  post_receive(0, 8);
  a.unhooked.wr_start(a.posts);
  a.unhooked.wr_send(a.posts);
  a.unhooked.wr_set_ud_addr(a.posts, a.ah, b.qp->qp_num, QKEY);
  a.unhooked.wr_set_inline_data(a.posts, "bye", 3);
  MUST(!a.unhooked.wr_complete(a.posts));
  MUST(!ibv_destroy_qp(a.qp));
  struct ibv_wc arrived;
  MUST(ibv_poll_cq(b.cq, 1, &arrived) == 1 && !memcmp(b.bytes, "bye", 3));
  puts("farewell: correct");
}

/// Waits until the caller ends it.
static void stall(void) {
  open_both(7);
  post_send(b.qp->qp_num, a.mr->lkey, 0, 8);
  pause();
}

int main(int count, char** words) {
  const struct {
    const char* name;
    void (*run)(void);
  } scenarios[] = {{"statuses", statuses}, {"handles", handles},
                   {"events", events},     {"order", order},
                   {"writes", writes},     {"stall", stall},
                   {"overrun", overrun},   {"unpolled-overrun", unpolled_overrun},
                   {"farewell", farewell}};
  for (int word = 1; word < count; ++word) {
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; ++i) {
      if (!strcmp(words[word], scenarios[i].name)) scenarios[i].run();
    }
  }
}
