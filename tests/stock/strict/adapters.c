/* What works on one adapter and fails on the next, each beside its correction. */
#include "rig.h"

#include <sys/mman.h>
#include <sys/resource.h>

static void move(struct end* end, enum ibv_qp_state state) {
  CHECK(!ibv_modify_qp(end->qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

CASE(discards_pages) {
  connect_ends();
  CHECK(madvise(a.bytes, 4096, MADV_DONTNEED) == 0);
  if (!wrong) CHECK(!ibv_dereg_mr(a.mr) && (a.mr = ibv_reg_mr(pd, a.bytes, SIZE, ALL)));
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 64));
  succeed(&a);
}

CASE(destroys_address_early) {
  open_end(&a, IBV_QPT_UD);
  printf("a=%#x\n", a.qp->qp_num);
  struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1};
  CHECK(!ibv_modify_qp(a.qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
  move(&a, IBV_QPS_RTR);
  to.qp_state = IBV_QPS_RTS;
  CHECK(!ibv_modify_qp(a.qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN));
  struct ibv_ah_attr address = path();
  struct ibv_ah *used = ibv_create_ah(pd, &address), *other = ibv_create_ah(pd, &address);
  struct ibv_sge local = part_of(a.mr, 0, 64);
  receive(&a, 1, part_of(a.mr, 4096, 128));
  struct ibv_send_wr wr = request(&(struct end){0}, IBV_WR_SEND, 7, &local);
  wr.wr.ud.ah = used;
  wr.wr.ud.remote_qpn = a.qp->qp_num;
  wr.wr.ud.remote_qkey = 1;
  post_request(&a, wr);
  CHECK(ibv_destroy_ah(wrong ? used : other) == 0);
  while (next(&a).wr_id != 7) continue;
  CHECK(ibv_destroy_ah(wrong ? other : used) == 0);
}

CASE(locks_queues) {
  struct rlimit limit = {wrong ? 64 << 10 : 1 << 20, 1 << 20};
  CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
  /* Destruction gives its share back. */
  for (int round = 0; round < 10; ++round) {
    struct ibv_cq* cq = ibv_create_cq(context, 4000, NULL, NULL, 0);
    printf("created=%d\n", cq != NULL);
    CHECK(!cq || ibv_destroy_cq(cq) == 0);
  }
}

CASE(signals_in_relaxed_region) {
  connect_ends();
  CHECK(ibv_dereg_mr(b.mr) == 0);
  CHECK((b.mr = ibv_reg_mr(pd, b.bytes, SIZE, ALL | (wrong ? IBV_ACCESS_RELAXED_ORDERING : 0))));
  volatile unsigned char* flag = &b.bytes[4096];
  bool stale = false;
  for (int round = 1; round <= 30; ++round) {
    memset(a.bytes, round, SIZE);
    struct ibv_sge data = part_of(a.mr, 0, 4096), signal = part_of(a.mr, 4096, 1);
    struct ibv_send_wr first = request(&a, IBV_WR_RDMA_WRITE, 6, &data);
    struct ibv_send_wr second = request(&a, IBV_WR_RDMA_WRITE, 7, &signal);
    second.wr.rdma.remote_addr += 4096;
    first.send_flags = 0;
    first.next = &second;
    post_request(&a, first);
    struct ibv_wc wc;
    int done = 0;
    while (*flag != round) done += ibv_poll_cq(a.cq, 1, &wc);
    stale = stale || !all_are(b.bytes, 4096, round);
    *flag = 0;
    if (!done) succeed(&a);
    /* Each write lands once. */
    CHECK(all_are(b.bytes, 4096, round) && *flag == 0);
  }
  printf("stale=%d\n", stale);
}

CASE(inlines_unasked) {
  CHECK((a.cq = ibv_create_cq(context, 64, NULL, NULL, 0)));
  struct ibv_qp_init_attr shape = shape_of(&a, IBV_QPT_RC);
  shape.cap.max_inline_data = wrong ? 0 : 8;
  CHECK((a.qp = ibv_create_qp(pd, &shape)));
  connect_ends();
  struct ibv_sge local = part_of(a.mr, 0, 8);
  struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, 7, &local);
  wr.send_flags |= IBV_SEND_INLINE;
  post_request(&a, wr);
  succeed(&a);
}

CASE(resets_with_work) {
  connect_ends();
  receive(&a, 1, part_of(a.mr, 0, 64));
  receive(&a, 2, part_of(a.mr, 64, 64));
  if (!wrong) {
    move(&a, IBV_QPS_ERR);
    CHECK(next(&a).wr_id == 1 && next(&a).wr_id == 2);
  }
  move(&a, IBV_QPS_RESET);
}

/* On a port whose GIDs 0 and 1 are one address, as RoCE v1 and v2. */
CASE(mixes_roce_versions) {
  open_end(&a, IBV_QPT_RC);
  open_end(&b, IBV_QPT_RC);
  printf("a=%#x b=%#x\n", a.qp->qp_num, b.qp->qp_num);
  CHECK(join(&a, &b) == 0);
  settings.gid_index = wrong;
  CHECK(join(&b, &a) == 0);
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 64));
  succeed(&a);
}

int main(int count, char** arguments) {
  static const struct named_case cases[] = {
      NAMED(discards_pages),      NAMED(destroys_address_early),
      NAMED(locks_queues),        NAMED(signals_in_relaxed_region),
      NAMED(inlines_unasked),     NAMED(resets_with_work),
      NAMED(mixes_roce_versions), {0}};
  return count == 3 ? run_case(cases, arguments) : 2;
}
