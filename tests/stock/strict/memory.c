/* Mistakes with buffers, regions and keys, each beside its correction. */
#include "rig.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* UCX replaces it with one that is safe only under the allocator's lock. */
void* sbrk(intptr_t growth) { abort(); }

CASE(reuses_buffer) {
  connect_ends();
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 5000));
  if (wrong) a.bytes[4998] = 'x';
  succeed(&a);
  a.bytes[4998] = 'x';
}

CASE(raises_flag) {
  connect_ends();
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 5000));
  a.bytes[wrong ? 4999 : 5000] = 'x';
  succeed(&a);
}

/* By then the adapter has sent it, so nothing but the check shows the mistake. */
CASE(reuses_buffer_later) {
  connect_ends();
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 5000));
  while (((volatile unsigned char*)b.bytes)[4999] != 'a') usleep(1000);
  if (wrong) a.bytes[0] = 'x';
  succeed(&a);
}

/* Inline data is copied, and a reply proves that the message has arrived. */
CASE(reuses_buffer_rightly) {
  connect_ends();
  struct ibv_sge small = part_of(a.mr, 0, 16);
  struct ibv_send_wr copied = request(&a, IBV_WR_RDMA_WRITE, 6, &small);
  copied.send_flags |= wrong ? 0 : IBV_SEND_INLINE;
  post_request(&a, copied);
  a.bytes[0] = 'x';
  succeed(&a);
  for (int round = 0; round < 20; ++round) {
    receive(&a, 1, part_of(a.mr, 4096, 64));
    receive(&b, 2, part_of(b.mr, 4096, 64));
    post(&a, IBV_WR_SEND, 7, part_of(a.mr, 0, 64));
    succeed(&b);
    post(&b, IBV_WR_SEND, 8, part_of(b.mr, 0, 64));
    for (int i = 0; i < 2; ++i) a.bytes[0] += succeed(&a).opcode == IBV_WC_RECV;
    succeed(&b);
  }
}

CASE(reuses_buffer_in_child) {
  connect_ends();
  if (fork() == 0) {
    a = b = (struct end){0};
    CHECK((pd = ibv_alloc_pd(context)));
    channel = NULL;
    reuses_buffer(wrong);
    close_end(&a);
    close_end(&b);
    CHECK(ibv_dealloc_pd(pd) == 0);
    _exit(0);
  }
  int status;
  CHECK(wait(&status) > 0 && status == 0);
}

/* The same mistake through ibv_wr_* and an extended CQ. */
CASE(reuses_buffer_extended) {
  struct ibv_cq_init_attr_ex cq_shape = {.cqe = 2 * DEPTH};
  struct ibv_cq_ex* cq = ibv_create_cq_ex(context, &cq_shape);
  CHECK(cq);
  a.cq = ibv_cq_ex_to_cq(cq);
  struct ibv_qp_init_attr_ex shape = {
      .send_cq = a.cq,
      .recv_cq = a.cq,
      .cap = {DEPTH, DEPTH, 2, 2, 64},
      .qp_type = IBV_QPT_RC,
      .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
      .pd = pd,
      .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
  a.qp = ibv_create_qp_ex(context, &shape);
  struct ibv_qp_ex* qp = a.qp ? ibv_qp_to_qp_ex(a.qp) : NULL;
  connect_ends();
  for (int round = 0; round < 2; ++round) {
    if (qp) {
      ibv_wr_start(qp);
      qp->wr_id = 7;
      qp->wr_flags = IBV_SEND_SIGNALED;
      ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.bytes);
      ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.bytes, 5000);
      CHECK(ibv_wr_complete(qp) == 0);
    } else {
      post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 5000));
    }
    if (wrong) ++a.bytes[0];
    struct ibv_poll_cq_attr nothing = {0};
    while (ibv_start_poll(cq, &nothing) == ENOENT) continue;
    CHECK(cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RDMA_WRITE);
    ibv_end_poll(cq);
    ++a.bytes[0];
  }
}

CASE(peeks_at_receive) {
  connect_ends();
  receive(&b, 1, part_of(b.mr, 0, 4096));
  if (wrong) printf("peeked=%02x%02x%02x%02x\n", b.bytes[0], b.bytes[1], b.bytes[2], b.bytes[3]);
  post(&a, IBV_WR_SEND, 7, part_of(a.mr, 0, 101));
  CHECK(succeed(&b).byte_len == 101);
  CHECK(all_are(b.bytes, 101, 'a') && all_are(b.bytes + 101, SIZE - 101, 'b'));
  /* A write with immediate leaves the receive's buffer alone. */
  receive(&b, 2, part_of(b.mr, 4096, 4096));
  post(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 8, part_of(a.mr, 0, 101));
  succeed(&b);
  CHECK(all_are(b.bytes + 101, SIZE - 101, 'b'));
}

CASE(peeks_at_read) {
  connect_ends();
  /* It holds the right bytes already, as it does in a loop. */
  memset(a.bytes, 'b', 64);
  post(&a, IBV_WR_RDMA_READ, 7, part_of(a.mr, 0, 64));
  if (wrong) printf("peeked=%02x%02x%02x%02x\n", a.bytes[0], a.bytes[1], a.bytes[2], a.bytes[3]);
  succeed(&a);
  CHECK(all_are(a.bytes, 64, 'b'));
}

static void* map_page(void* at) {
  return mmap(at, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* Both end with the region's deregistration. */
static void write_from(struct ibv_mr* mr) {
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(mr, 0, 256));
  next(&a);
  CHECK(ibv_dereg_mr(mr) == 0);
}

static struct ibv_mr* anew(struct ibv_mr* mr, void* memory, size_t size) {
  CHECK(ibv_dereg_mr(mr) == 0 && (mr = ibv_reg_mr(pd, memory, size, ALL)));
  return mr;
}

CASE(unmaps) {
  connect_ends();
  void* page = map_page(NULL);
  struct ibv_mr* mr = ibv_reg_mr(pd, page, 4096, ALL);
  CHECK(munmap(page, 4096) == 0 && map_page(page) == page);
  write_from(wrong ? mr : anew(mr, page, 4096));
}

CASE(frees) {
  connect_ends();
  void* volatile block = calloc(1, 256);
  struct ibv_mr* mr = ibv_reg_mr(pd, block, 256, ALL);
  free(block);
  /* As a registration cache does: the same block has the same pages. */
  if (!wrong) CHECK(malloc(256) == block);
  write_from(mr);
}

CASE(frees_large_block) {
  enum { LARGE = 1 << 20 };
  connect_ends();
  void* volatile block = malloc(LARGE);
  struct ibv_mr* mr = ibv_reg_mr(pd, block, LARGE, ALL);
  free(block);
  block = malloc(LARGE);
  write_from(wrong ? mr : anew(mr, block, LARGE));
}

CASE(unmaps_target) {
  connect_ends();
  void* page = map_page(NULL);
  struct ibv_mr* mr = ibv_reg_mr(pd, page, 4096, ALL);
  CHECK(munmap(page, 4096) == 0 && map_page(page) == page);
  if (!wrong) mr = anew(mr, page, 4096);
  struct ibv_sge local = part_of(a.mr, 0, 256);
  struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, 7, &local);
  wr.wr.rdma.remote_addr = (uintptr_t)page;
  wr.wr.rdma.rkey = mr->rkey;
  post_request(&a, wr);
  next(&a);
  CHECK(ibv_dereg_mr(mr) == 0);
}

static void deregister(struct end* end) {
  CHECK(ibv_dereg_mr(end->mr) == 0);
  end->mr = NULL;
}

CASE(deregisters_early) {
  connect_ends();
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 64));
  if (wrong) deregister(&a);
  printf("status=%d\n", next(&a).status);
}

CASE(deregisters_target) {
  connect_ends();
  post(&a, IBV_WR_RDMA_WRITE, 7, part_of(a.mr, 0, 64));
  if (wrong) deregister(&b);
  printf("status=%d\n", next(&a).status);
}

CASE(deregisters_receive) {
  connect_ends();
  struct ibv_sge local = part_of(a.mr, 0, 64);
  struct ibv_send_wr message = request(&a, IBV_WR_SEND, 7, &local);
  receive(&b, 9, part_of(b.mr, 0, 64));
  if (wrong) deregister(&b);
  post_request(&a, message);
  printf("status=%d\n", next(&b).status);
}

CASE(locks_too_much) {
  struct rlimit limit = {wrong ? 64 << 10 : 128 << 10, 128 << 10};
  CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
  void* memory = aligned_alloc(4096, 40 << 10);
  /* Each registration counts, also of the same pages, and deregistration gives its share back. */
  for (int round = 0; round < 3; ++round) {
    struct ibv_mr* first = ibv_reg_mr(pd, memory, 40 << 10, ALL);
    struct ibv_mr* second = ibv_reg_mr(pd, memory, 40 << 10, ALL);
    printf("errno=%d\n", second ? 0 : errno);
    CHECK(first && ibv_dereg_mr(first) == 0 && (!second || ibv_dereg_mr(second) == 0));
  }
}

CASE(locks_beyond_default) {
  struct rlimit limit = {8 << 20, 8 << 20};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) puts("cannot set the limit");
  size_t size = wrong ? 9 << 20 : 1 << 20;
  struct ibv_mr* mr = ibv_reg_mr(pd, aligned_alloc(4096, size), size, ALL);
  printf("errno=%d\n", mr ? 0 : errno);
  if (mr) ibv_dereg_mr(mr);
}

CASE(gives_lkey_away) {
  connect_ends();
  struct ibv_sge local = part_of(a.mr, 0, 64);
  struct ibv_send_wr wr = request(&a, IBV_WR_RDMA_WRITE, 7, &local);
  if (wrong) wr.wr.rdma.rkey = b.mr->lkey;
  post_request(&a, wr);
  printf("status=%d\n", next(&a).status);
  CHECK(all_are(b.bytes, 64, wrong && b.mr->lkey != b.mr->rkey ? 'b' : 'a'));
}

CASE(uses_rkey_locally) {
  connect_ends();
  struct ibv_sge local = part_of(a.mr, 0, 64);
  if (wrong) local.lkey = a.mr->rkey;
  post(&a, IBV_WR_RDMA_WRITE, 7, local);
  printf("status=%d\n", next(&a).status);
}

CASE(leaks) {
  connect_ends();
  if (wrong) exit(0);
}

int main(int count, char** arguments) {
  static const struct named_case cases[] = {NAMED(reuses_buffer),
                                            NAMED(raises_flag),
                                            NAMED(reuses_buffer_later),
                                            NAMED(reuses_buffer_rightly),
                                            NAMED(reuses_buffer_in_child),
                                            NAMED(reuses_buffer_extended),
                                            NAMED(peeks_at_receive),
                                            NAMED(peeks_at_read),
                                            NAMED(unmaps),
                                            NAMED(frees),
                                            NAMED(frees_large_block),
                                            NAMED(unmaps_target),
                                            NAMED(deregisters_early),
                                            NAMED(deregisters_target),
                                            NAMED(deregisters_receive),
                                            NAMED(locks_too_much),
                                            NAMED(locks_beyond_default),
                                            NAMED(gives_lkey_away),
                                            NAMED(uses_rkey_locally),
                                            NAMED(leaks),
                                            {0}};
  return count == 3 ? run_case(cases, arguments) : 2;
}
