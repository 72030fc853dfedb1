// A correct program that does everything at once, for sanitizers and debuggers to watch. Threads
// make, use and destroy objects, others share one connection, and the main thread forks, copies
// descriptors and cancels a reader. Every byte is checked. Usage: busy_threads ROUNDS
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), abort()))

enum { workers = 3, size = 20000 };

static struct ibv_pd* pd;
static struct ibv_ah_attr path = {.port_num = 1};
static int rounds;
static sem_t receives;

struct end {
  struct ibv_comp_channel* channel;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  struct ibv_mr* mr;
};

static struct end make_end(void) {
  struct end end;
  MUST(end.channel = ibv_create_comp_channel(pd->context));
  MUST(end.cq = ibv_create_cq(pd->context, 8, NULL, end.channel, 0));
  struct ibv_qp_init_attr shape = {
      .send_cq = end.cq, .recv_cq = end.cq, .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC};
  MUST(end.qp = ibv_create_qp(pd, &shape));
  MUST(end.mr = ibv_reg_mr(pd, calloc(1, size), size, IBV_ACCESS_LOCAL_WRITE));
  return end;
}

static void destroy_end(struct end end) {
  void* buffer = end.mr->addr;
  MUST(!ibv_destroy_qp(end.qp) && !ibv_destroy_cq(end.cq) && !ibv_dereg_mr(end.mr));
  MUST(!ibv_destroy_comp_channel(end.channel));
  free(buffer);
}

static void aim(struct end end, struct end peer) {
  struct ibv_qp_attr step = {.qp_state = IBV_QPS_INIT,
                             .port_num = 1,
                             .path_mtu = IBV_MTU_1024,
                             .dest_qp_num = peer.qp->qp_num,
                             .ah_attr = path,
                             .min_rnr_timer = 1,
                             .timeout = 14,
                             .retry_cnt = 7,
                             .rnr_retry = 7};
  MUST(!ibv_modify_qp(end.qp, &step,
                      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
  step.qp_state = IBV_QPS_RTR;
  MUST(!ibv_modify_qp(end.qp, &step,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  step.qp_state = IBV_QPS_RTS;
  MUST(!ibv_modify_qp(end.qp, &step,
                      IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                          IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void await_completion(struct end end) {
  struct ibv_wc completion;
  for (MUST(!ibv_req_notify_cq(end.cq, 0)); ibv_poll_cq(end.cq, 1, &completion) == 0;) {
    struct ibv_cq* cq;
    void* context;
    MUST(!ibv_get_cq_event(end.channel, &cq, &context) && !ibv_req_notify_cq(cq, 0));
    ibv_ack_cq_events(cq, 1);
  }
  MUST(completion.status == IBV_WC_SUCCESS);
}

static void post_receive(struct end end) {
  struct ibv_sge all = {(uintptr_t)end.mr->addr, size, end.mr->lkey};
  struct ibv_recv_wr request = {.sg_list = &all, .num_sge = 1}, *refused;
  MUST(!ibv_post_recv(end.qp, &request, &refused));
}

static void send_message(struct end end, int number) {
  struct ibv_sge all = {(uintptr_t)memset(end.mr->addr, number, size), size, end.mr->lkey};
  struct ibv_send_wr *refused,
      request = {
          .sg_list = &all, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
  MUST(!ibv_post_send(end.qp, &request, &refused));
  await_completion(end);
}

static void take_message(struct end end, int number) {
  await_completion(end);
  const unsigned char* bytes = end.mr->addr;
  MUST(bytes[0] == (unsigned char)number && memcmp(bytes, bytes + 1, size - 1) == 0);
}

static void* churn(void* unused) {
  for (int round = 1; round <= rounds; ++round) {
    const struct end one = make_end(), other = make_end();
    aim(one, other);
    aim(other, one);
    post_receive(other);
    send_message(one, round);
    take_message(other, round);
    destroy_end(one);
    destroy_end(other);
  }
  return unused;
}

static void* produce(void* end) {
  for (int number = 1; number <= 10 * rounds; ++number) {
    MUST(!sem_wait(&receives));
    send_message(*(struct end*)end, number);
  }
  return NULL;
}

static void* consume(void* end) {
  for (int number = 1; number <= 10 * rounds; ++number) {
    post_receive(*(struct end*)end);
    MUST(!sem_post(&receives));
    take_message(*(struct end*)end, number);
  }
  return NULL;
}

static void* wait_for_ever(void* channel) {
  static struct ibv_cq* cq;
  static void* context;
  ibv_get_cq_event(channel, &cq, &context);
  return NULL;
}

static void cancel_a_reader(struct ibv_comp_channel* channel) {
  pthread_t reader;
  void* result;
  MUST(!pthread_create(&reader, NULL, wait_for_ever, channel));
  usleep(200);
  MUST(!pthread_cancel(reader) && !pthread_join(reader, &result) && result == PTHREAD_CANCELED);
}

static void run_a_program(void) {
  const pid_t child = fork();
  if (child == 0) {
    close_range(3, ~0U, 0);
    _exit(execl("/bin/true", "true", NULL));
  }
  int status;
  MUST(waitpid(child, &status, 0) == child && status == 0);
}

int main(int count, char** arguments) {
  MUST(count == 2 && (rounds = atoi(arguments[1])) > 0);
  struct ibv_device** devices = ibv_get_device_list(NULL);
  struct ibv_context* context;
  struct ibv_port_attr port = {0};
  MUST(devices && devices[0] && (context = ibv_open_device(devices[0])));
  MUST((pd = ibv_alloc_pd(context)) && !ibv_query_port(context, 1, &port));
  path.dlid = port.lid;
  path.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  MUST(!ibv_query_gid(context, 1, 0, &path.grh.dgid));

  // These are registered while there is one thread, and so reached by pointer.
  struct end producer = make_end(), consumer = make_end(), idle = make_end();
  aim(producer, consumer);
  aim(consumer, producer);
  MUST(!sem_init(&receives, 0, 0));
  pthread_t threads[workers + 2];
  for (int i = 0; i < workers; ++i) MUST(!pthread_create(&threads[i], NULL, churn, NULL));
  MUST(!pthread_create(&threads[workers], NULL, produce, &producer));
  MUST(!pthread_create(&threads[workers + 1], NULL, consume, &consumer));
  for (int round = 0; round < rounds; round += 5) {
    run_a_program();
    cancel_a_reader(idle.channel);
    MUST(!close(dup(context->cmd_fd)) && !close(dup(idle.channel->fd)));
  }
  for (int i = 0; i < workers + 2; ++i) MUST(!pthread_join(threads[i], NULL));

  destroy_end(producer);
  destroy_end(consumer);
  destroy_end(idle);
  MUST(!ibv_dealloc_pd(pd) && !ibv_close_device(context));
  ibv_free_device_list(devices);
  puts("all is well");
}
