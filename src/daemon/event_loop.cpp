#include "daemon/event_loop.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cstring>

#include "abi/control/lifetime.hpp"
#include "abi/control/socket.hpp"
#include "base/result.hpp"

namespace softhca::daemon {
namespace {

using control::Message;
using control::Request;

constexpr Duration first_pause = std::chrono::microseconds(100);
constexpr Duration longest_pause = std::chrono::milliseconds(10);
constexpr int source_bits = 8;
constexpr std::size_t most_watched = 16;
/// A request that comes during a system call waits for it, and then for another.
constexpr int mail_looks_per_poll = 128;

}  // namespace

EventLoop::EventLoop(Service& service, Poller poller, IdleWatch idle_watch)
    : service_(service), poller_(std::move(poller)), idle_watch_(std::move(idle_watch)) {}

std::uint64_t EventLoop::token(Source source, std::uint64_t number) {
  static_assert(raw(Source::timer) == Poller::timer_token);
  return number << source_bits | raw(source);
}

Result<> EventLoop::start(int listener) {
  listener_ = listener;
  spare_ = duplicate(listener);
  // Edge-triggered, so that a connection that cannot be accepted does not make the loop spin.
  SOFTHCA_TRY(poller_.watch(listener, token(Source::listener, 0), EPOLLIN | EPOLLET));
  const int wake = service_.wake_descriptor();
  return add_source(wake, [wake] {
    eventfd_t unused = 0;
    ::eventfd_read(wake, &unused);
  });
}

Result<> EventLoop::add_source(int fd, std::function<void()> on_ready) {
  SOFTHCA_TRY(poller_.watch(fd, token(Source::other, other_sources_.size())));
  other_sources_.push_back(std::move(on_ready));
  return {};
}

EventLoop::Ending EventLoop::run() {
  while (true) {
    const Instant now = monotonic_now();
    present_deferred(now);
    // Replies go out after the step, so that a verb's consequences have happened when it returns.
    Instant deadline = service_.step(now);
    if (send_replies()) deadline = now;
    if (stopping_) return Ending::ordered;

    for (const auto& [id, deferred] : deferred_) deadline = std::min(deadline, deferred.due);
    if (has_known_users()) {
      idle_watch_.note_users();
    } else {
      deadline = std::min(deadline, idle_watch_.note_no_known_users(now));
      if (idle_watch_.expired() && connections_.empty()) return Ending::idle;
    }
    dispatch(wait(now, deadline));
  }
}

/// The descriptors are always looked at after the mailboxes, for the sake of `dispatch`'s order.
std::span<const epoll_event> EventLoop::wait(Instant now, Instant deadline) {
  std::span<const epoll_event> events;
  const auto look = [&] {
    for (int i = 0; i < mail_looks_per_poll && !find_mail(); ++i) spin_pause();
    events = poller_.wait(now, now);
    return !with_mail_.empty() || !events.empty();
  };
  const bool eager = std::exchange(expects_mail_, false) && deadline > now;
  if (eager && request_wait_.poll(look)) return events;
  if (!find_mail() && deadline > now) {
    for (const auto& [id, mailbox] : watched_) mailbox->set_watched(false);
    find_mail();
    watched_.clear();
  }
  return poller_.wait(now, with_mail_.empty() ? deadline : now);
}

bool EventLoop::find_mail() {
  for (const auto& [id, mailbox] : watched_) {
    if (mailbox->has_request()) with_mail_.push_back(id);
  }
  return !with_mail_.empty();
}

void EventLoop::watch_mailbox(ConnectionId id, control::Mailbox& mailbox) {
  const std::pair entry(id, &mailbox);
  if (std::ranges::find(watched_, entry) != watched_.end()) return;
  if (watched_.size() == most_watched) {
    const auto [oldest, its_mailbox] = watched_.front();
    its_mailbox->set_watched(false);
    if (its_mailbox->has_request()) with_mail_.push_back(oldest);
    watched_.erase(watched_.begin());
  }
  mailbox.set_watched(true);
  watched_.push_back(entry);
}

void EventLoop::dispatch(std::span<const epoll_event> events) {
  const auto source_of = [](const epoll_event& event) {
    return static_cast<Source>(event.data.u64 & ((1U << source_bits) - 1));
  };
  // Endings first: whoever saw a process end must find that the daemon has seen it too.
  for (const epoll_event& event : events) {
    const ConnectionId id{event.data.u64 >> source_bits};
    const Source source = source_of(event);
    if (source == Source::owner || (source == Source::socket && (event.events & EPOLLHUP) != 0)) {
      drop(id, source == Source::socket);
    } else if (source == Source::joined) {
      poller_.forget(joined_[id].get());
      joined_.erase(id);
    }
  }
  std::vector<ConnectionId> mail = std::exchange(with_mail_, {});
  for (const epoll_event& event : events) {
    const std::uint64_t number = event.data.u64 >> source_bits;
    switch (source_of(event)) {
      case Source::listener: accept_connections(); break;
      case Source::other: other_sources_[number](); break;
      case Source::socket: read_request(ConnectionId{number}, Way::socket); break;
      case Source::bell: mail.push_back(ConnectionId{number}); break;
      default: break;
    }
  }
  for (const ConnectionId id : mail) read_request(id, Way::mailbox);
}

bool EventLoop::accept_connections() {
  bool any = false;
  while (true) {
    UniqueFd socket(::accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
      if ((errno == EMFILE || errno == ENFILE) && turn_one_away()) continue;
      return any;
    }
    ucred peer{};
    socklen_t size = sizeof peer;
    const ConnectionId id{++last_connection_};
    if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
        (peer.uid == ::geteuid() || allowed_users_.contains(peer.uid)) &&
        poller_.watch(socket.get(), token(Source::socket, raw(id)))) {
      connections_[id] = {.socket = std::move(socket), .pid = peer.pid};
      any = true;
    }
  }
}

bool EventLoop::turn_one_away() {
  spare_ = {};
  const bool found = static_cast<bool>(UniqueFd(::accept(listener_, nullptr, nullptr)));
  spare_ = duplicate(listener_);
  return found;
}

void EventLoop::read_request(ConnectionId id, Way way) {
  const auto found = connections_.find(id);
  if (found == connections_.end() || stopping_) return;
  Connection& connection = found->second;
  // A ring may come after its request has been found.
  if (way == Way::mailbox && !connection.mailbox->has_request()) return;
  // A connection carries one request at a time.
  if (std::exchange(connection.asked_by, way) != Way::none) return drop(id);

  if (way == Way::mailbox) watch_mailbox(id, *connection.mailbox);
  auto request =
      way == Way::mailbox ? connection.mailbox->take() : control::receive(connection.socket.get());
  if (!request) {
    const int error = request.error().error_number();
    if (error == EMFILE) return reply_with_error(id, error, "the daemon has no descriptors left");
    connection.asked_by = Way::none;
    if (error != EAGAIN) drop(id, request.error().is<reasons::DeviceFailed>());
    return;
  }
  if (request->header.version != control::protocol_version) {
    return reply_with_error(id, EPROTONOSUPPORT,
                            "the daemon belongs to another version of softhca");
  }
  if (const auto adopted = adopt_owner(id, connection, *request); !adopted) {
    return reply_with_error(id, adopted.error().error_number(), "cannot watch the process");
  }

  switch (request->header.request) {
    case Request::join: return join(id, connection, *request);
    case Request::open_mailbox: return open_mailbox(id, connection);
    case Request::down:
      connection.awaits_end = true;
      replies_.emplace_back(id, Message{});
      return stop();
    case Request::status:
    case Request::inspect:
    case Request::fault:
    case Request::host:
    case Request::set_functions:
    case Request::map_pkey:
    case Request::set_port: break;
    default:
      if (!std::exchange(connection.is_user, true)) ++users_;
  }
  connection.known_to_service = true;
  if (!present(id, *request)) {
    deferred_[id] = {std::move(*request), first_pause, monotonic_now() + first_pause};
  }
}

void EventLoop::open_mailbox(ConnectionId id, Connection& connection) {
  if (connection.mailbox) return reply_with_error(id, EEXIST, "the connection has a mailbox");
  Message reply;
  auto mailbox = control::Mailbox::create(reply);
  const Result<> made =
      mailbox ? poller_.watch(mailbox->bell(), token(Source::bell, raw(id)), EPOLLIN | EPOLLET)
              : refuse(mailbox.error());
  if (!made) return reply_with_error(id, made.error().error_number(), "cannot make a mailbox");
  connection.mailbox = std::move(*mailbox);
  replies_.emplace_back(id, std::move(reply));
}

Result<> EventLoop::adopt_owner(ConnectionId id, Connection& connection, Message& request) {
  if (request.header.has_pidfd == 0) return {};
  if (request.descriptors.empty()) return refuse(reasons::SystemError{EBADF});
  UniqueFd pidfd = std::move(request.descriptors.front());
  request.descriptors.erase(request.descriptors.begin());
  request.header.has_pidfd = 0;
  if (connection.owner) return {};
  SOFTHCA_TRY(poller_.watch(pidfd.get(), token(Source::owner, raw(id))));
  connection.owner = std::move(pidfd);
  return {};
}

void EventLoop::join(ConnectionId id, Connection& connection, const Message& request) {
  if (request.body.size() < sizeof(control::JoinTerms) || joined_.contains(id)) {
    return reply_with_error(id, EINVAL, "malformed request");
  }
  const auto terms = load<control::JoinTerms>(request.body.data());
  if (terms.prefers_new != 0 && ever_joined_ && !has_known_users() &&
      !idle_watch_.has_unseen_users()) {
    return stop();
  }
  if (terms.contradicts != 0) return reply_with_error(id, EEXIST, "");

  // The connection closes when `run` becomes the program, so the process is watched by itself.
  UniqueFd pidfd = std::move(connection.owner);
  if (pidfd) poller_.forget(pidfd.get());
  if (pidfd && poller_.watch(pidfd.get(), token(Source::joined, raw(id)))) {
    joined_[id] = std::move(pidfd);
  } else if (connection.pid > 0) {
    idle_watch_.add_unwatched_process(connection.pid);
  }
  idle_watch_.note_users();
  ever_joined_ = true;
  kept_ = kept_ || terms.until_down != 0;
  replies_.emplace_back(id, Message{.body = to_bytes(control::DaemonIdentity{::getpid()})});
}

bool EventLoop::present(ConnectionId id, Message& request) {
  auto reply = service_.handle({id, connections_.at(id).pid}, request);
  if (!reply) return false;

  replies_.emplace_back(id, std::move(*reply));
  return true;
}

void EventLoop::present_deferred(Instant now) {
  for (auto it = deferred_.begin(); it != deferred_.end();) {
    Deferred& deferred = it->second;
    if (deferred.due <= now) {
      if (present(it->first, deferred.request)) {
        it = deferred_.erase(it);
        continue;
      }
      deferred.pause = std::min(deferred.pause * 2, longest_pause);
      deferred.due = now + deferred.pause;
    }
    ++it;
  }
}

void EventLoop::reply_with_error(ConnectionId id, int error, std::string_view text) {
  replies_.emplace_back(id, control::refusal(error, text));
}

bool EventLoop::send_replies() {
  bool dropped = false;
  for (const auto& [id, reply] : replies_) {
    const auto found = connections_.find(id);
    // A full socket belongs to a client that does not read its replies.
    if (found != connections_.end() && !send_reply(found->second, reply)) {
      drop(id, true);
      dropped = true;
    }
  }
  replies_.clear();
  return dropped;
}

Result<> EventLoop::send_reply(Connection& connection, const Message& reply) {
  const int socket = connection.socket.get();
  if (std::exchange(connection.asked_by, Way::none) != Way::mailbox) {
    return control::send(socket, reply);
  }
  expects_mail_ = expects_mail_ || connection.mailbox->client_runs_elsewhere();
  return connection.mailbox->answer(socket, reply);
}

void EventLoop::drop(ConnectionId id, bool may_live) {
  const auto node = connections_.extract(id);
  if (node.empty()) return;
  const Connection& connection = node.mapped();
  poller_.forget(connection.socket.get());
  if (connection.owner) poller_.forget(connection.owner.get());
  if (connection.mailbox) poller_.forget(connection.mailbox->bell());
  std::erase_if(watched_, [&](const auto& entry) { return entry.first == id; });
  deferred_.erase(id);
  if (connection.is_user) --users_;
  if (!connection.known_to_service) return;
  return may_live ? service_.hung_up(id) : service_.disconnected(id);
}

std::vector<UniqueFd> EventLoop::close_connections() {
  std::vector<UniqueFd> waiting;
  for (auto& [id, connection] : connections_) {
    if (connection.awaits_end) waiting.push_back(std::move(connection.socket));
  }
  watched_.clear();
  connections_.clear();
  joined_.clear();
  deferred_.clear();
  return waiting;
}

}  // namespace softhca::daemon
