// Opens the first device late, and writes to itself through it: after changing to the uid that its
// argument names, or with "thread" after the main thread has exited.
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { size = 100000, access_flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static void connect_to_itself(struct ibv_qp* qp) {
  struct ibv_port_attr port;
  REQUIRE(ibv_query_port(qp->context, 1, &port) == 0);
  struct ibv_qp_attr wanted = {.qp_state = IBV_QPS_INIT,
                               .path_mtu = IBV_MTU_1024,
                               .dest_qp_num = qp->qp_num,
                               .qp_access_flags = access_flags,
                               .ah_attr = {.dlid = port.lid, .port_num = 1},
                               .port_num = 1};
  REQUIRE(!ibv_modify_qp(qp, &wanted,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
  wanted.qp_state = IBV_QPS_RTR;
  REQUIRE(!ibv_modify_qp(qp, &wanted,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  wanted.qp_state = IBV_QPS_RTS;
  REQUIRE(!ibv_modify_qp(qp, &wanted,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

#ifdef OWN_ALLOCATOR
// As a plug-in may bring one. glibc's `free` would abort on these blocks.
void* calloc(size_t count, size_t each) {
  static _Alignas(16) char arena[1 << 20];
  static size_t used = 16;
  char* block = &arena[used];
  used += (count * each + 31) / 16 * 16;
  REQUIRE(used < sizeof arena);
  return block;
}
void free(void* block) { (void)block; }
#endif

static void write_from(char* bytes, void (*discard)(void*)) {
  static char target[size], expected[size];
  memset(bytes, 0x5a, size);
  memset(expected, 0x5a, size);
  memset(target, 0, size);
  struct ibv_device** devices = ibv_get_device_list(NULL);
  REQUIRE(devices != NULL && devices[0] != NULL);
  struct ibv_context* context = ibv_open_device(devices[0]);
  REQUIRE(context != NULL);
  struct ibv_pd* pd = ibv_alloc_pd(context);
  struct ibv_cq* cq = ibv_create_cq(context, 4, NULL, NULL, 0);
  REQUIRE(pd != NULL && cq != NULL);
  struct ibv_mr* from = ibv_reg_mr(pd, bytes, size, 0);
  struct ibv_mr* to = ibv_reg_mr(pd, target, size, access_flags);
  struct ibv_qp_init_attr shape = {
      .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  struct ibv_qp* qp = ibv_create_qp(pd, &shape);
  REQUIRE(from != NULL && to != NULL && qp != NULL);
  connect_to_itself(qp);

  struct ibv_sge source = {(uintptr_t)bytes, size, from->lkey};
  if (discard != NULL) discard(bytes);
  struct ibv_send_wr request = {.sg_list = &source,
                                .num_sge = 1,
                                .opcode = IBV_WR_RDMA_WRITE,
                                .wr.rdma = {(uintptr_t)target, to->rkey}};
  struct ibv_send_wr* refused;
  REQUIRE(ibv_post_send(qp, &request, &refused) == 0);
  struct ibv_wc completion;
  while (ibv_poll_cq(cq, 1, &completion) == 0) continue;
  REQUIRE(completion.status == IBV_WC_SUCCESS && memcmp(target, expected, size) == 0);
  puts("all is well");
}

void write_to_itself(void) {
  static char bytes[size];
  write_from(bytes, NULL);
}

static void unmap(void* bytes) { munmap(bytes, size); }

void write_from_what_it_has_given_back(void) {
  REQUIRE(access("/sys/class/infiniband/mlx4_0", F_OK) == 0);
  write_from(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), unmap);
  write_from(malloc(64 << 20), free);
}

static void* outlive(void* main_thread) {
  REQUIRE(pthread_join((pthread_t)main_thread, NULL) == 0);
  // The kernel takes the address space from that thread a little later.
  while (access("/proc/self/exe", F_OK) == 0) usleep(100);
  write_to_itself();
  exit(0);
}

int main(int count, char** arguments) {
  if (count > 1 && strcmp(arguments[1], "thread") == 0) {
    pthread_t worker;
    REQUIRE(pthread_create(&worker, NULL, outlive, (void*)pthread_self()) == 0);
    pthread_exit(NULL);
  }
  if (count > 1) REQUIRE(setuid(atoi(arguments[1])) == 0);
  write_to_itself();
}
