// The daemon's one thread: it takes connections and requests to the service, and never waits for a
// client.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "abi/control/mailbox.hpp"
#include "daemon/idle_watch.hpp"
#include "daemon/poller.hpp"
#include "daemon/service.hpp"

namespace softhca::daemon {

class EventLoop {
 public:
  enum class Ending : std::uint8_t {
    /// Nobody needs the fabric. It may be run again, if somebody has come meanwhile.
    idle,
    /// By `down`, by a signal, or to make way for a fabric with other options.
    ordered,
  };

  EventLoop(Service& service, Poller poller, IdleWatch idle_watch);

  /// The listener stays the caller's.
  Result<> start(int listener);
  /// Calls `on_ready` whenever `fd` is readable.
  Result<> add_source(int fd, std::function<void()> on_ready);

  /// Beside the daemon's own.
  void allow_user(uid_t user) { allowed_users_.insert(user); }

  Ending run();
  void stop() { stopping_ = true; }
  /// Takes the connections that wait, and returns whether there were any.
  bool accept_connections();
  /// Closes all connections but those that wait for the fabric's end, which are returned.
  std::vector<UniqueFd> close_connections();

 private:
  enum class Way : std::uint8_t { none, socket, mailbox };

  struct Connection {
    UniqueFd socket;
    int pid = 0;
    /// A pidfd, whose process's end ends the connection.
    UniqueFd owner;
    std::optional<control::Mailbox> mailbox;
    /// The way that the request came which has not been answered yet.
    Way asked_by = Way::none;
    bool known_to_service = false;
    /// Looking at a fabric, as `status` does, is no use of it.
    bool is_user = false;
    bool awaits_end = false;
  };

  struct Deferred {
    control::Message request;
    Duration pause{};
    Instant due;
  };

  enum class Source : std::uint8_t { timer, listener, other, socket, bell, owner, joined };
  static std::uint64_t token(Source source, std::uint64_t number);

  std::span<const epoll_event> wait(Instant now, Instant deadline);
  /// Notes the watched mailboxes that hold a request, and returns whether there are any.
  bool find_mail();
  void watch_mailbox(ConnectionId id, control::Mailbox& mailbox);
  void dispatch(std::span<const epoll_event> events);
  bool turn_one_away();
  void read_request(ConnectionId id, Way way);
  void open_mailbox(ConnectionId id, Connection& connection);
  Result<> adopt_owner(ConnectionId id, Connection& connection, control::Message& request);
  void join(ConnectionId id, Connection& connection, const control::Message& request);
  bool present(ConnectionId id, control::Message& request);
  void present_deferred(Instant now);
  void reply_with_error(ConnectionId id, int error, std::string_view text);
  /// Returns whether a connection had to be dropped.
  bool send_replies();
  Result<> send_reply(Connection& connection, const control::Message& reply);
  void drop(ConnectionId id, bool may_live = false);
  [[nodiscard]] bool has_known_users() const { return kept_ || users_ > 0 || !joined_.empty(); }

  Service& service_;
  Poller poller_;
  control::EagerWait request_wait_;
  IdleWatch idle_watch_;
  int listener_ = -1;
  /// Given up to turn a connection away when there are no descriptors left.
  UniqueFd spare_;
  std::vector<std::function<void()>> other_sources_;

  std::uint64_t last_connection_ = 0;
  std::unordered_map<ConnectionId, Connection> connections_;
  /// The pidfds of the programs that `run` launched, by the connection that they came on.
  std::map<ConnectionId, UniqueFd> joined_;
  std::map<ConnectionId, Deferred> deferred_;
  std::vector<std::pair<ConnectionId, control::Message>> replies_;
  /// The mailboxes that were used last, whose clients do not ring until the daemon has slept.
  std::vector<std::pair<ConnectionId, control::Mailbox*>> watched_;
  /// Those that are to be read after the next look for endings.
  std::vector<ConnectionId> with_mail_;
  /// A client has just been answered, and can make its next request while the daemon polls.
  bool expects_mail_ = false;
  std::size_t users_ = 0;
  bool kept_ = false;
  bool ever_joined_ = false;
  std::set<uid_t> allowed_users_;
  bool stopping_ = false;
};

}  // namespace softhca::daemon
