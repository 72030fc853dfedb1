// `all_to_all HOSTS`, on each of host1 to hostN: connects to every other by rdma_cm, exchanges a
// message with each, and checks every word. It says "ready" and waits for a line before it
// connects.
#include <netdb.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_HOSTS = 254, WORDS = 2048 };

struct peer {
  struct rdma_cm_id* id;
  struct ibv_mr* region;
  uint32_t out[WORDS], in[WORDS];
};

static struct peer peers[MOST_HOSTS + 1];
static int self;

static void require(bool succeeded, const char* what) {
  if (succeeded) return;
  perror(what);
  exit(1);
}

static uint32_t word_of(int from, int to, int index) { return from << 24 | to << 16 | index; }

static struct addrinfo* address_of(int host) {
  char name[16];
  struct addrinfo* found;
  snprintf(name, sizeof name, "host%d", host);
  require(getaddrinfo(name, "7471", NULL, &found) == 0, name);
  return found;
}

static void prepare(struct rdma_cm_id* id, int host) {
  struct ibv_qp_init_attr shape = {.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  struct peer* peer = id->context = &peers[host];
  peer->id = id;
  for (int index = 0; index < WORDS; ++index) peer->out[index] = word_of(self, host, index);
  require(rdma_create_qp(id, NULL, &shape) == 0, "rdma_create_qp");
  peer->region = rdma_reg_msgs(id, peer, sizeof *peer);
  require(peer->region && rdma_post_recv(id, NULL, peer->in, sizeof peer->in, peer->region) == 0,
          "rdma_post_recv");
}

/// True for an event that establishes a connection.
static bool handle(struct rdma_cm_event* event) {
  struct rdma_cm_id* id = event->id;
  struct peer* peer = id->context;
  switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED: require(rdma_resolve_route(id, 1000) == 0, "route"); break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      prepare(id, peer - peers);
      require(rdma_connect(id, NULL) == 0, "rdma_connect");
      break;
    case RDMA_CM_EVENT_CONNECT_REQUEST:
      // The last byte of its address says which host it is.
      prepare(id, ntohl(id->route.addr.dst_sin.sin_addr.s_addr) & 0xff);
      require(rdma_accept(id, NULL) == 0, "rdma_accept");
      break;
    case RDMA_CM_EVENT_ESTABLISHED:
      require(rdma_post_send(id, NULL, peer->out, sizeof peer->out, peer->region, 0) == 0, "send");
      return true;
    default: require(event->event == RDMA_CM_EVENT_DISCONNECTED, rdma_event_str(event->event));
  }
  return false;
}

int main(int count, char** words) {
  char name[64];
  const int hosts = count == 2 ? atoi(words[1]) : 0;
  require(gethostname(name, sizeof name) == 0 && sscanf(name, "host%d", &self) == 1, "name");
  struct rdma_event_channel* channel = rdma_create_event_channel();
  struct rdma_cm_id* id;
  require(channel && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0, "rdma_create_id");
  require(rdma_bind_addr(id, address_of(self)->ai_addr) == 0 && rdma_listen(id, 0) == 0, "listen");
  puts("ready");
  fflush(stdout);
  getchar();

  for (int host = self + 1; host <= hosts; ++host) {
    require(rdma_create_id(channel, &id, &peers[host], RDMA_PS_TCP) == 0, "rdma_create_id");
    require(rdma_resolve_addr(id, NULL, address_of(host)->ai_addr, 1000) == 0, "resolve");
  }
  for (int connected = 0; connected < hosts - 1;) {
    struct rdma_cm_event* event;
    require(rdma_get_cm_event(channel, &event) == 0, "rdma_get_cm_event");
    connected += handle(event);
    rdma_ack_cm_event(event);
  }
  for (int host = 1; host <= hosts; ++host) {
    if (host == self) continue;
    struct ibv_wc sent, received;
    require(rdma_get_send_comp(peers[host].id, &sent) == 1 && sent.status == 0, "the send");
    require(rdma_get_recv_comp(peers[host].id, &received) == 1 && received.status == 0, "receive");
    for (int index = 0; index < WORDS; ++index) {
      require(peers[host].in[index] == word_of(host, self, index), "a word");
    }
  }
  printf("%d messages are correct\n", hosts - 1);
  return 0;
}
