/* Failures whose obvious explanation would be false. They need no strict mode. */
#include "rig.h"

#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>

static void send_in_vain(enum ibv_wr_opcode opcode) {
  post(&a, opcode, 7, part_of(a.mr, 0, 64));
  printf("status=%d\n", next(&a).status);
}

CASE(loses_receives_in_reset) {
  settings.retries = 1;
  connect_ends();
  for (int id = 0; id < 10; ++id) receive(&b, id, part_of(b.mr, 0, 64));
  post(&a, IBV_WR_SEND, 6, part_of(a.mr, 0, 64));
  succeed(&a);
  struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
  CHECK(!ibv_modify_qp(a.qp, &reset, IBV_QP_STATE) && !ibv_modify_qp(b.qp, &reset, IBV_QP_STATE));
  CHECK(join(&a, &b) == 0 && join(&b, &a) == 0);
  send_in_vain(IBV_WR_SEND);
}

/* GID 0 is RoCE v1 on the first device, and v2 on the second. */
CASE(speaks_v1_to_v2) {
  settings.retries = 1;
  open_end(&a, IBV_QPT_RC);
  struct ibv_pd* own = pd;
  struct ibv_comp_channel* own_channel = channel;
  struct ibv_context* own_context = context;
  CHECK((context = ibv_open_device(ibv_get_device_list(NULL)[1])) && (pd = ibv_alloc_pd(context)));
  channel = NULL;
  open_end(&b, IBV_QPT_RC);
  CHECK(join(&b, &a) == 0 && ibv_query_gid(context, 1, 0, &gid) == 0 && join(&a, &b) == 0);
  context = own_context, pd = own, channel = own_channel;
  send_in_vain(IBV_WR_RDMA_WRITE);
}

CASE(loses_its_address) {
  settings.retries = 1;
  while (ibv_query_gid(context, 1, settings.gid_index, &gid) == 0 && gid.raw[12] != 192) {
    ++settings.gid_index;
  }
  connect_ends();
  CHECK(system("ip address del 192.0.2.1/24 dev net0") == 0);
  while (ibv_query_gid(context, 1, settings.gid_index, &gid) == 0 && gid.raw[12] == 192) continue;
  send_in_vain(IBV_WR_RDMA_WRITE);
}

CASE(fills_receive_queue) {
  CHECK(wrong || dlopen("libfabric.so.1", RTLD_NOW));
  connect_ends();
  struct ibv_recv_wr wr = {0}, *bad;
  while (ibv_post_recv(b.qp, &wr, &bad) == 0) continue;
}

CASE(names_nobody) {
  settings.retries = 1;
  port.lid = 999;
  open_end(&a, IBV_QPT_RC);
  open_end(&b, IBV_QPT_RC);
  CHECK(join(&a, &(struct end){&(struct ibv_qp){.qp_num = 0x7777}}) == 0);
  send_in_vain(IBV_WR_RDMA_WRITE);
}

static sem_t copying;

static void stay(int signal) {
  sem_post(&copying);
  for (;;) pause();
}

static void* write_from(void* end) {
  post(end, IBV_WR_RDMA_WRITE, 1, part_of(a.mr, 0, SIZE));
  return NULL;
}

static void* deregister(void* region) { return ibv_dereg_mr(region), NULL; }

/* A write never ends, since its source faults, and so neither does its target's deregistration.
   Other writes use that region's key meanwhile, until one fails. */
CASE(meets_a_deregistration) {
  connect_ends();
  struct end first = a, target = b;
  a = b = (struct end){0};
  connect_ends();
  const struct end second = a;
  struct ibv_sge probe = part_of(second.mr, 0, 8);
  struct ibv_send_wr late = request(&a, IBV_WR_RDMA_WRITE, 7, &probe);
  late.wr.rdma.remote_addr = (uintptr_t)target.bytes;
  late.wr.rdma.rkey = target.mr->rkey;
  a = first, b = target;

  /* softhca would follow the usual mprotect. */
  int (*protect)(void*, size_t, int) = dlsym(dlopen("libc.so.6", RTLD_NOW), "mprotect");
  CHECK(signal(SIGSEGV, stay) != SIG_ERR && protect(a.bytes, SIZE, PROT_NONE) == 0);
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, write_from, &a) == 0 && sem_wait(&copying) == 0);
  CHECK(pthread_create(&thread, NULL, deregister, b.mr) == 0);
  first = second;
  do post_request(&first, late);
  while (next(&first).status == IBV_WC_SUCCESS);
  _exit(0);
}

int main(int count, char** arguments) {
  static const struct named_case cases[] = {NAMED(loses_receives_in_reset),
                                            NAMED(speaks_v1_to_v2),
                                            NAMED(loses_its_address),
                                            NAMED(fills_receive_queue),
                                            NAMED(names_nobody),
                                            NAMED(meets_a_deregistration),
                                            {0}};
  return count == 3 ? run_case(cases, arguments) : 2;
}
