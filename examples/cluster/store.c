// A replicated store for one number. The primary copies each new value into its backup's memory
// with an RDMA write, and only then answers the client. It has one bug, which failover.sh finds.
//
//   store serve [BACKUP]     a server; with BACKUP, the primary
//   store put HOST NUMBER
//   store get HOST
#include <inttypes.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum kind { PUT, GET, LOCATE, DONE, REFUSED };

struct message {
  uint32_t kind;
  uint32_t rkey;
  /// The number; in the answer to LOCATE, its address.
  uint64_t value;
};

static uint64_t stored;
/// The primary's connection to its backup, and where that keeps the number.
static struct rdma_cm_id* backup;
static struct message replica;

static void require(bool succeeded, const char* what) {
  if (succeeded) return;
  perror(what);
  exit(1);
}

/// To `host`, or to listen on if that is null.
static struct rdma_cm_id* endpoint(const char* host) {
  struct rdma_addrinfo hints = {.ai_flags = host ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
  struct ibv_qp_init_attr shape = {.cap = {2, 1, 1, 1, sizeof(struct message)}, .sq_sig_all = 1};
  struct rdma_addrinfo* address;
  struct rdma_cm_id* id;
  require(rdma_getaddrinfo(host, "7471", &hints, &address) == 0, "rdma_getaddrinfo");
  require(rdma_create_ep(&id, address, NULL, &shape) == 0, "rdma_create_ep");
  rdma_freeaddrinfo(address);
  return id;
}

static struct ibv_mr* expect_message(struct rdma_cm_id* id, struct message* message) {
  struct ibv_mr* region = rdma_reg_msgs(id, message, sizeof *message);
  require(region && rdma_post_recv(id, NULL, message, sizeof *message, region) == 0, "receive");
  return region;
}

static bool await_message(struct rdma_cm_id* id) {
  struct ibv_wc completion;
  return rdma_get_recv_comp(id, &completion) == 1 && completion.status == IBV_WC_SUCCESS;
}

static bool send_message(struct rdma_cm_id* id, struct message message) {
  struct ibv_wc completion;
  return rdma_post_send(id, NULL, &message, sizeof message, NULL, IBV_SEND_INLINE) == 0 &&
         rdma_get_send_comp(id, &completion) == 1 && completion.status == IBV_WC_SUCCESS;
}

/// Connects, and gives the server's answer to one request.
static struct message ask(struct rdma_cm_id* server, struct message request) {
  uint8_t timeout = 12;  // 17 ms for each of 8 tries.
  struct message answer;
  struct ibv_mr* region = expect_message(server, &answer);
  rdma_set_option(server, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout);
  require(rdma_connect(server, NULL) == 0, "rdma_connect");
  require(send_message(server, request) && await_message(server), "request");
  rdma_dereg_mr(region);
  return answer;
}

static bool replicate(uint64_t value) {
  struct ibv_wc written;
  if (rdma_post_write(backup, NULL, &value, sizeof value, NULL, IBV_SEND_INLINE, replica.value,
                      replica.rkey) != 0) {
    return false;
  }
  return rdma_get_send_comp(backup, &written) == 1;
}

static struct message answer(struct rdma_cm_id* client, struct message request) {
  if (request.kind == LOCATE) {
    struct ibv_mr* region = rdma_reg_write(client, &stored, sizeof stored);
    require(region, "rdma_reg_write");
    return (struct message){DONE, region->rkey, (uintptr_t)&stored};
  }
  if (request.kind == PUT) {
    if (backup && !replicate(request.value)) return (struct message){.kind = REFUSED};
    stored = request.value;
  }
  return (struct message){.kind = DONE, .value = stored};
}

static void serve(void) {
  struct rdma_cm_id* listener = endpoint(NULL);
  require(rdma_listen(listener, 0) == 0, "rdma_listen");
  puts("ready");
  fflush(stdout);
  for (struct rdma_cm_id* client; rdma_get_request(listener, &client) == 0;) {
    struct message request = {.kind = GET};
    struct ibv_mr* region = expect_message(client, &request);
    if (rdma_accept(client, NULL) == 0 && await_message(client)) {
      send_message(client, answer(client, request));
    }
    rdma_dereg_mr(region);
    // The primary's connection stays, for its writes.
    if (request.kind != LOCATE) rdma_destroy_ep(client);
  }
}

int main(int count, char** words) {
  const char* command = count > 1 ? words[1] : "";
  if (strcmp(command, "serve") == 0 && count <= 3) {
    if (count == 3) replica = ask(backup = endpoint(words[2]), (struct message){.kind = LOCATE});
    serve();
    return 1;
  }
  if (strcmp(command, "put") == 0 && count == 4) {
    const struct message request = {.kind = PUT, .value = strtoull(words[3], NULL, 10)};
    return ask(endpoint(words[2]), request).kind == DONE ? 0 : 1;
  }
  if (strcmp(command, "get") == 0 && count == 3) {
    printf("%" PRIu64 "\n", ask(endpoint(words[2]), (struct message){.kind = GET}).value);
    return 0;
  }
  fputs("usage: store serve [BACKUP] | put HOST NUMBER | get HOST\n", stderr);
  return 2;
}
