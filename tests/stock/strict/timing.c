/* Mistakes with order, completions, events and addresses, each beside its correction. */
#include "rig.h"

#include <poll.h>

CASE(polls_once) {
  connect_ends();
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 64));
  struct ibv_wc wc;
  int found = ibv_poll_cq(a.cq, 1, &wc);
  printf("found=%d\n", wrong || found ? found : succeed(&a).wr_id == 7);
}

/* Prints the order of the completions of a send and its reply, in each round. */
CASE(expects_send_first) {
  connect_ends();
  printf("order=");
  for (int round = 0; round < 32; ++round) {
    receive(&a, 1, part_of(a.mr, 4096, 64));
    receive(&b, 2, part_of(b.mr, 4096, 64));
    post(&a, IBV_WR_SEND, 7, part_of(a.mr, 0, 64));
    succeed(&b);
    post(&b, IBV_WR_SEND, 8, part_of(b.mr, 0, 64));
    uint64_t first = succeed(&a).wr_id, second = succeed(&a).wr_id;
    CHECK(first + second == 8);
    putchar(!wrong || first == 7 ? 's' : 'r');
    succeed(&b);
  }
  putchar('\n');
}

/* The same for two QPs on one CQ. Each QP keeps its own order. */
CASE(expects_posting_order) {
  CHECK((a.cq = b.cq = ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0)));
  connect_ends();
  printf("order=");
  for (int round = 0; round < 32; ++round) {
    for (uint64_t id = 0; id < 4; ++id) {
      struct end* from = id < 2 || !wrong ? &a : &b;
      post(from, IBV_WR_RDMA_WRITE, id, part_of(from->mr, 4096, 64));
    }
    uint64_t ids[4], places[4];
    for (int i = 0; i < 4; ++i) places[ids[i] = succeed(&a).wr_id] = i;
    CHECK(places[0] < places[1] && places[2] < places[3]);
    putchar(ids[0] == 0 ? 'a' : 'b');
  }
  putchar('\n');
  b.cq = NULL;
  close_end(&b);
}

CASE(receives_late) {
  connect_ends();
  if (!wrong) receive(&b, 1, part_of(b.mr, 0, 64));
  post(&a, IBV_WR_SEND, 7, part_of(a.mr, 0, 64));
  if (wrong) receive(&b, 1, part_of(b.mr, 0, 64));
  succeed(&a);
  succeed(&b);
  CHECK(all_are(b.bytes, 64, 'a'));
}

CASE(receives_late_shared) {
  struct ibv_srq_init_attr shape = {.attr = {DEPTH, 1}};
  CHECK((settings.srq = ibv_create_srq(pd, &shape)));
  receives_late(wrong);
}

CASE(falls_behind) {
  connect_ends();
  for (int i = 0; i < (wrong ? 15 : 16); ++i) receive(&b, i, part_of(b.mr, 64 * i, 64));
  for (int i = 0; i < 16; ++i) post(&a, IBV_WR_SEND, i, part_of(a.mr, 0, 64));
  if (wrong) receive(&b, 15, part_of(b.mr, 64 * 15, 64));
  for (uint64_t i = 0; i < 16; ++i) CHECK(succeed(&a).wr_id == i && succeed(&b).wr_id == i);
}

CASE(trusts_last_byte) {
  connect_ends();
  volatile unsigned char* landed = b.bytes;
  int torn = 0;
  for (int round = 1; round < 200 && !torn; ++round) {
    memset(a.bytes, round, SIZE);
    memset(b.bytes, 0, SIZE);
    post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, SIZE));
    if (wrong) {
      while (landed[SIZE - 1] != round) continue;
      torn = landed[0] != round;
    }
    succeed(&a);
    CHECK(all_are(b.bytes, SIZE, round));
    if (round == 20 && getenv("FEW_ROUNDS")) break;
  }
  printf("torn=%d\n", torn);
}

static void post_after_read(struct ibv_send_wr later, bool fenced) {
  struct ibv_sge local = part_of(a.mr, 0, 64);
  struct ibv_send_wr read = request(&a, IBV_WR_RDMA_READ, 6, &local);
  later.send_flags |= fenced ? IBV_SEND_FENCE : 0;
  read.next = &later;
  post_request(&a, read);
}

CASE(forwards_read) {
  connect_ends();
  receive(&b, 1, part_of(b.mr, 4096, 64));
  struct ibv_sge local = part_of(a.mr, 0, 64);
  post_after_read(request(&a, IBV_WR_SEND, 7, &local), !wrong);
  CHECK(succeed(&a).wr_id == 6 && succeed(&a).wr_id == 7 && all_are(a.bytes, 64, 'b'));
  succeed(&b);
  printf("forwarded=%02x\n", b.bytes[4096]);
}

CASE(overwrites_read) {
  connect_ends();
  struct ibv_sge local = part_of(a.mr, 4096, 64);
  post_after_read(request(&a, IBV_WR_RDMA_WRITE, 7, &local), !wrong);
  CHECK(succeed(&a).wr_id == 6 && succeed(&a).wr_id == 7);
  printf("read=%c\n", a.bytes[0]);
}

/* The send tells the peer that it may use its buffer again. */
CASE(releases_before_read) {
  connect_ends();
  receive(&b, 1, part_of(b.mr, 4096, 64));
  struct ibv_sge local = part_of(a.mr, 4096, 64);
  post_after_read(request(&a, IBV_WR_SEND, 7, &local), !wrong);
  succeed(&b);
  memset(b.bytes, 'x', 64);
  CHECK(succeed(&a).wr_id == 6 && succeed(&a).wr_id == 7);
  printf("read=%c\n", a.bytes[0]);
}

CASE(reads_too_deep) {
  settings.peer_read_depth = 2;
  settings.read_depth = wrong ? 4 : 2;
  connect_ends();
  for (int i = 0; i < 4; ++i) post(&a, IBV_WR_RDMA_READ, i, part_of(a.mr, 64 * i, 64));
  printf("statuses=");
  for (int i = 0; i < 4; ++i) printf("%d%s", next(&a).status, i < 3 ? "," : "\n");
}

CASE(reads_without_depth) {
  settings.read_depth = wrong ? 0 : 1;
  connect_ends();
  post(&a, IBV_WR_RDMA_READ, 7, part_of(a.mr, 0, 64));
  printf("status=%d\n", next(&a).status);
}

CASE(arms_and_sleeps) {
  connect_ends();
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 64));
  struct ibv_wc wc;
  while (ibv_poll_cq(a.cq, 1, &wc) == 0) {
    CHECK(ibv_req_notify_cq(a.cq, 0) == 0);
    if (!wrong && ibv_poll_cq(a.cq, 1, &wc) == 1) break;
    struct ibv_cq* cq;
    void* unused;
    CHECK(ibv_get_cq_event(channel, &cq, &unused) == 0);
    ibv_ack_cq_events(cq, 1);
  }
  CHECK(wc.wr_id == 7);
}

CASE(reads_failed_opcode) {
  connect_ends();
  receive(&a, 1, part_of(a.mr, 0, 64));
  struct ibv_qp_attr error = {.qp_state = IBV_QPS_ERR};
  CHECK(ibv_modify_qp(a.qp, &error, IBV_QP_STATE) == 0);
  struct ibv_wc wc = next(&a);
  CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && wc.qp_num == a.qp->qp_num);
  printf("receive=%d length=%#x\n", wrong ? (wc.opcode & IBV_WC_RECV) != 0 : wc.wr_id == 1,
         wrong ? wc.byte_len : 0);
}

CASE(overruns_cq) {
  if (wrong) settings.cq_entries = 7;
  connect_ends();
  for (int i = 0; i < 8; ++i) post(&a, IBV_WR_RDMA_WRITE, i, part_of(a.mr, 0, 64));
  struct pollfd events = {context->async_fd, POLLIN};
  if (wrong) CHECK(poll(&events, 1, -1) == 1);
  for (int i = 0; i < 8 && !wrong; ++i) succeed(&a);
}

CASE(has_small_cq) {
  settings.cq_entries = wrong ? 20 : 2 * DEPTH;
  connect_ends();
  printf("entries=%d\n", a.cq->cqe);
}

CASE(connects_without_lid) {
  settings.without_lid = wrong;
  open_end(&a, IBV_QPT_RC);
  printf("a=%#x errno=%d\n", a.qp->qp_num, join(&a, &a));
}

CASE(sends_datagram_without_lid) {
  settings.without_lid = wrong;
  open_end(&a, IBV_QPT_UD);
  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1};
  CHECK(!ibv_modify_qp(a.qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
  to.qp_state = IBV_QPS_RTR;
  CHECK(!ibv_modify_qp(a.qp, &to, IBV_QP_STATE));
  to.qp_state = IBV_QPS_RTS;
  CHECK(!ibv_modify_qp(a.qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN));
  struct ibv_ah_attr address = path();
  struct ibv_ah* ah = ibv_create_ah(pd, &address);
  struct ibv_sge local = part_of(a.mr, 0, 64);
  receive(&a, 1, part_of(a.mr, 4096, 128));
  post_request(&a, (struct ibv_send_wr){.wr_id = 7,
                                        .sg_list = &local,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_SEND,
                                        .wr.ud = {ah, a.qp->qp_num, 1}});
  struct ibv_wc wc = next(&a);
  printf("a=%#x id=%d status=%d\n", a.qp->qp_num, (int)wc.wr_id, wc.status);
  CHECK(ibv_destroy_ah(ah) == 0);
}

int main(int count, char** arguments) {
  static const struct named_case cases[] = {NAMED(polls_once),
                                            NAMED(expects_send_first),
                                            NAMED(expects_posting_order),
                                            NAMED(receives_late),
                                            NAMED(receives_late_shared),
                                            NAMED(falls_behind),
                                            NAMED(trusts_last_byte),
                                            NAMED(forwards_read),
                                            NAMED(overwrites_read),
                                            NAMED(releases_before_read),
                                            NAMED(reads_too_deep),
                                            NAMED(reads_without_depth),
                                            NAMED(arms_and_sleeps),
                                            NAMED(reads_failed_opcode),
                                            NAMED(overruns_cq),
                                            NAMED(has_small_cq),
                                            NAMED(connects_without_lid),
                                            NAMED(sends_datagram_without_lid),
                                            {0}};
  return count == 3 ? run_case(cases, arguments) : 2;
}
