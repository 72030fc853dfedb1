// One QP that writes to itself five times. It prints the first thing that goes wrong, and exits 1.
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

static void check(const char* call, int error) {
  if (error == 0) return;
  printf("%s: errno %d\n", call, error);
  exit(1);
}

static void* made(const char* call, void* object) {
  if (object == NULL) check(call, errno != 0 ? errno : -1);
  return object;
}

static void connect_to_itself(struct ibv_qp* qp) {
  struct ibv_port_attr port;
  union ibv_gid gid;
  check("ibv_query_port", ibv_query_port(qp->context, 1, &port));
  check("ibv_query_gid", ibv_query_gid(qp->context, 1, 0, &gid));
  struct ibv_qp_attr attributes = {
      .qp_state = IBV_QPS_INIT,
      .port_num = 1,
      .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
      .path_mtu = IBV_MTU_1024,
      .dest_qp_num = qp->qp_num,
      .ah_attr = {.dlid = port.lid, .port_num = 1, .is_global = 1, .grh = {gid, .hop_limit = 1}},
      .timeout = 12,
      .retry_cnt = 3};
  const int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                       IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC};
  for (int step = 0; step < 3; ++step, ++attributes.qp_state) {
    check("ibv_modify_qp", ibv_modify_qp(qp, &attributes, IBV_QP_STATE | masks[step]));
  }
}

static void await_completion(struct ibv_cq* cq) {
  struct ibv_wc completion;
  struct pollfd events = {.fd = cq->context->async_fd, .events = POLLIN};
  for (int polled; (polled = ibv_poll_cq(cq, 1, &completion)) != 1;) {
    check("ibv_poll_cq", -polled);
    struct ibv_async_event event;
    if (poll(&events, 1, 1) != 1 || ibv_get_async_event(cq->context, &event) != 0) continue;
    printf("event: %s\n", ibv_event_type_str(event.event_type));
    if (event.event_type == IBV_EVENT_CQ_ERR) exit(1);
    ibv_ack_async_event(&event);
  }
  if (completion.status == IBV_WC_SUCCESS) return;
  printf("request %d: %s\n", (int)completion.wr_id, ibv_wc_status_str(completion.status));
  exit(1);
}

int main(void) {
  static char memory[16];
  struct ibv_context* context =
      made("ibv_open_device", ibv_open_device(*ibv_get_device_list(NULL)));
  struct ibv_pd* domain = made("ibv_alloc_pd", ibv_alloc_pd(context));
  struct ibv_mr* region = made(
      "ibv_reg_mr",
      ibv_reg_mr(domain, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
  struct ibv_cq* cq = made("ibv_create_cq", ibv_create_cq(context, 8, NULL, NULL, 0));
  struct ibv_qp_init_attr shape = {
      .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  struct ibv_qp* qp = made("ibv_create_qp", ibv_create_qp(domain, &shape));
  connect_to_itself(qp);

  for (int id = 1; id <= 5; ++id) {
    struct ibv_sge segment = {(uintptr_t)memory, 8, region->lkey};
    struct ibv_send_wr request = {.wr_id = id,
                                  .sg_list = &segment,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_RDMA_WRITE,
                                  .wr.rdma = {(uintptr_t)memory + 8, region->rkey}};
    struct ibv_send_wr* bad = NULL;
    check("ibv_post_send", ibv_post_send(qp, &request, &bad));
    await_completion(cq);
  }
  check("ibv_dereg_mr", ibv_dereg_mr(region));
  puts("all is well");
  return 0;
}
