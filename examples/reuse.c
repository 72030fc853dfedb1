/* A bug for `softhca run --strict` to find: a buffer is refilled before its write has completed.
 * One QP writes to itself, on the first adapter, whose port 1 must be InfiniBand. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct { char source[64], target[64]; } memory;

static void require(int succeeded, const char* what) {
  if (succeeded) return;
  fprintf(stderr, "cannot %s\n", what);
  exit(1);
}

static void connect_to_itself(struct ibv_qp* qp) {
  struct ibv_port_attr port;
  require(ibv_query_port(qp->context, 1, &port) == 0, "query the port");
  struct ibv_qp_attr attributes = {.port_num = 1,
                                   .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                                   .path_mtu = IBV_MTU_1024,
                                   .dest_qp_num = qp->qp_num,
                                   .ah_attr = {.dlid = port.lid, .port_num = 1},
                                   .timeout = 14,
                                   .retry_cnt = 7};
  const struct {
    enum ibv_qp_state state;
    int mask;
  } steps[] = {{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
               {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
               {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                 IBV_QP_MAX_QP_RD_ATOMIC}};
  for (int step = 0; step < 3; ++step) {
    attributes.qp_state = steps[step].state;
    require(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | steps[step].mask) == 0, "connect the QP");
  }
}

static void write_message(struct ibv_qp* qp, struct ibv_mr* mr) {
  struct ibv_sge source = {(uintptr_t)memory.source, sizeof memory.source, mr->lkey};
  struct ibv_send_wr *refused, write = {.wr_id = 1,
                                        .sg_list = &source,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_RDMA_WRITE,
                                        .send_flags = IBV_SEND_SIGNALED,
                                        .wr.rdma = {(uintptr_t)memory.target, mr->rkey}};
  strcpy(memory.source, "first message");
  require(ibv_post_send(qp, &write, &refused) == 0, "post the write");
  strcpy(memory.source, "second message"); /* The bug: this belongs after the poll. */

  struct ibv_wc completion;
  int polled;
  while ((polled = ibv_poll_cq(qp->send_cq, 1, &completion)) == 0) continue;
  require(polled == 1 && completion.status == IBV_WC_SUCCESS, "write");
}

int main(void) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  struct ibv_context* context = devices && *devices ? ibv_open_device(*devices) : NULL;
  require(context != NULL, "open an adapter");
  struct ibv_pd* pd = ibv_alloc_pd(context);
  struct ibv_cq* cq = ibv_create_cq(context, 16, NULL, NULL, 0);
  require(pd && cq, "create a PD and a CQ");
  struct ibv_mr* mr =
      ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  struct ibv_qp_init_attr wanted = {
      .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  struct ibv_qp* qp = ibv_create_qp(pd, &wanted);
  require(mr && qp, "create an MR and a QP");

  connect_to_itself(qp);
  write_message(qp, mr);
  printf("arrived: %s\n", memory.target);

  ibv_destroy_qp(qp);
  ibv_dereg_mr(mr);
  ibv_destroy_cq(cq);
  ibv_dealloc_pd(pd);
  ibv_close_device(context);
  ibv_free_device_list(devices);
}
