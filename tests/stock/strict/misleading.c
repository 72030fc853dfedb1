/* Failures whose obvious explanation would be false. They need no strict mode. */
#include "rig.h"

#include <dlfcn.h>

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

int main(int count, char** arguments) {
  static const struct named_case cases[] = {NAMED(loses_receives_in_reset),
                                            NAMED(speaks_v1_to_v2),
                                            NAMED(loses_its_address),
                                            NAMED(fills_receive_queue),
                                            {0}};
  return count == 3 ? run_case(cases, arguments) : 2;
}
