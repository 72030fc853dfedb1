#include "daemon/stand_in_sockets.hpp"

#include <sys/socket.h>

#include "base/result.hpp"

namespace softhca::daemon {
namespace {

/// The rest of a longer datagram is lost.
constexpr std::size_t max_request_size = 8192;

}  // namespace

Result<UniqueFd> StandInSockets::open(Answerer answer) {
  // Unlike a datagram socket, this kind ignores the address that a netlink program sends to.
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return refuse_with_errno();
  }
  UniqueFd ours(ends[0]), theirs(ends[1]);
  SOFTHCA_TRY(poller_.watch(ours.get(), ours.get()));
  clients_[ends[0]] = {std::move(ours), std::move(answer)};
  return theirs;
}

void StandInSockets::serve() {
  const Instant now = monotonic_now();
  for (const epoll_event& event : poller_.wait(now, now)) {
    const auto found = clients_.find(static_cast<int>(event.data.u64));
    if (found == clients_.end()) continue;
    Client& client = found->second;
    const bool was_full = !client.unsent.empty();
    // What a client has written before it hung up still counts.
    bool stays = (event.events & EPOLLERR) == 0 && take_turn(client);
    if (stays && was_full == !client.unsent.empty()) continue;
    poller_.forget(found->first);
    stays = stays && poller_.watch(found->first, found->first, was_full ? EPOLLIN : EPOLLOUT);
    if (!stays) clients_.erase(found);
  }
}

bool StandInSockets::take_turn(Client& client) {
  const int socket = client.socket.get();
  if (client.unsent.empty()) {
    std::array<std::byte, max_request_size> request;
    const ssize_t size = ::recv(socket, request.data(), request.size(), MSG_DONTWAIT);
    // Neither has an empty datagram, so that is the end.
    if (size <= 0) return size < 0 && errno == EAGAIN;
    for (Bytes& reply : client.answer(ByteView(request).first(size))) {
      client.unsent.push_back(std::move(reply));
    }
  }
  for (; !client.unsent.empty(); client.unsent.pop_front()) {
    const Bytes& reply = client.unsent.front();
    if (::send(socket, reply.data(), reply.size(), MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
      return errno == EAGAIN;
    }
  }
  return true;
}

}  // namespace softhca::daemon
