/* Mistakes in posts that are made as UCX makes them: with stores, beside a worker's progress. */
#include "rig.h"

#include <infiniband/mlx5dv.h>
#include <sys/mman.h>
#include <uct/api/uct.h>

static ucs_async_context_t* async;
static uct_worker_h worker;
static struct mlx5dv_qp rings;
static uint16_t blocks;

static void start(void) {
  connect_ends();
  struct mlx5dv_obj object = {.qp = {a.qp, &rings}};
  CHECK(mlx5dv_init_obj(&object, MLX5DV_OBJ_QP) == 0);
  CHECK(ucs_async_context_create(UCS_ASYNC_MODE_POLL, &async) == UCS_OK);
  CHECK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker) == UCS_OK);
  for (int round = 0; round < 10; ++round) uct_worker_progress(worker);
}

/* It reaches the start of b's buffer. */
static void store(uint8_t opcode, struct ibv_sge local, uint8_t flags) {
  struct {
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_raddr_seg remote;
    struct mlx5_wqe_data_seg data;
  }* wqe = (void*)((char*)rings.sq.buf + blocks * rings.sq.stride);
  mlx5dv_set_ctrl_seg(&wqe->control, blocks, opcode, 0, a.qp->qp_num, flags, 3, 0, 0);
  wqe->remote = (struct mlx5_wqe_raddr_seg){htobe64((uintptr_t)b.bytes), htobe32(b.mr->rkey)};
  mlx5dv_set_data_seg(&wqe->data, local.length, local.lkey, local.addr);
  __atomic_store_n(&rings.dbrec[MLX5_SND_DBR], htobe32(++blocks), __ATOMIC_RELEASE);
  *(volatile uint64_t*)rings.bf.reg = *(uint64_t*)wqe;
}

static void finish(void) {
  struct ibv_wc wc;
  while (ibv_poll_cq(a.cq, 1, &wc) == 0) uct_worker_progress(worker);
  printf("status=%d\n", wc.status);
  uct_worker_destroy(worker);
  ucs_async_context_destroy(async);
}

CASE(stores_for_unmapped_memory) {
  start();
  void* bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  struct ibv_mr* mr = ibv_reg_mr(pd, bytes, SIZE, ALL);
  CHECK(mr);
  if (wrong) munmap(bytes, SIZE);
  store(MLX5_OPCODE_RDMA_WRITE, part_of(mr, 0, 256), MLX5_WQE_CTRL_CQ_UPDATE);
  finish();
  CHECK(ibv_dereg_mr(mr) == 0);
}

CASE(stores_over_read) {
  start();
  store(MLX5_OPCODE_RDMA_READ, part_of(a.mr, 0, 256), 0);
  store(MLX5_OPCODE_RDMA_WRITE, part_of(a.mr, 4096, 256),
        MLX5_WQE_CTRL_CQ_UPDATE | (wrong ? 0 : MLX5_WQE_CTRL_FENCE));
  finish();
  printf("read=%c\n", a.bytes[0]);
}

CASE(reuses_stored_buffer) {
  start();
  store(MLX5_OPCODE_RDMA_WRITE, part_of(a.mr, 0, 256), MLX5_WQE_CTRL_CQ_UPDATE);
  uct_worker_progress(worker);
  if (wrong) memset(a.bytes, 'x', 256);
  finish();
  printf("written=%c\n", b.bytes[0]);
}

int main(int count, char** arguments) {
  static const struct named_case cases[] = {
      NAMED(stores_for_unmapped_memory), NAMED(stores_over_read), NAMED(reuses_stored_buffer), {0}};
  return count == 3 ? run_case(cases, arguments) : 2;
}
