// A plain TCP program that knows nothing of RDMA. `socket_echo PORT` returns what one client sends;
// `socket_echo PORT BYTES` sends that many, and checks what comes back.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { block_size = 50000 };

static void require(int done, const char* step) {
  if (done) return;
  perror(step);
  exit(1);
}

static void serve(int listener, const struct sockaddr* address, socklen_t size) {
  require(bind(listener, address, size) == 0 && listen(listener, 1) == 0, "listen");
  const int peer = accept(listener, NULL, NULL);
  require(peer >= 0, "accept");
  static char block[block_size];
  for (ssize_t got; (got = read(peer, block, sizeof block)) > 0;) {
    require(write(peer, block, got) == got, "write");
  }
  close(peer);
}

static void ask(int peer, const struct sockaddr* address, socklen_t size, long total) {
  require(connect(peer, address, size) == 0, "connect");
  static char sent[block_size], echoed[block_size];
  long done = 0;
  for (; done < total; done += block_size) {
    for (long i = 0; i < block_size; ++i) sent[i] = (char)((done + i) % 251);
    require(write(peer, sent, block_size) == block_size, "write");
    require(recv(peer, echoed, block_size, MSG_WAITALL) == block_size, "recv");
    require(memcmp(sent, echoed, block_size) == 0, "the echo differs");
  }
  printf("%ld bytes came back\n", done);
}

int main(int argc, char** argv) {
  require(argc >= 2, "usage: socket_echo PORT [BYTES]");
  const struct sockaddr_in address = {.sin_family = AF_INET,
                                      .sin_port = htons(atoi(argv[1])),
                                      .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  require(fd >= 0, "socket");
  if (argc == 2) {
    serve(fd, (const struct sockaddr*)&address, sizeof address);
  } else {
    ask(fd, (const struct sockaddr*)&address, sizeof address, atol(argv[2]));
  }
  return close(fd);
}
