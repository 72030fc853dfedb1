// A shared page that carries a connection's requests and replies, at a tenth of the socket's cost.
// While both ends are awake it takes no system call. A sleeping daemon is rung on an eventfd, and a
// sleeping client is woken by futex. What is too large or has descriptors still takes the socket.
#pragma once

#include <atomic>

#include "abi/control/eager_wait.hpp"
#include "abi/control/protocol.hpp"

namespace softhca::control {

/// The client may write anything into it at any time.
struct MailboxPage {
  enum class Turn : std::uint32_t { answered, answered_by_socket, asked, asked_and_asleep };

  std::atomic<Turn> turn;
  /// The daemon will look here before it next sleeps, so there is no need to ring.
  std::atomic<std::uint32_t> watched;
  /// Where each last ran. Neither end polls for one that needs the same processor.
  std::atomic<int> client_cpu, daemon_cpu;
  std::atomic<std::uint32_t> body_size;
  Header header;
  std::array<std::byte, 4096 - 128> body;
};
static_assert(sizeof(MailboxPage) <= 4096);

/// The daemon's end. It never waits.
class Mailbox {
 public:
  /// Adds the descriptors of the page and of the bell to `reply`.
  static Result<Mailbox> create(Message& reply);

  /// Becomes readable anew with each ring; it need not be read.
  [[nodiscard]] int bell() const { return bell_.get(); }
  [[nodiscard]] bool has_request() const;
  /// A copy of the request. EBADMSG if it is none.
  Result<Message> take();
  Result<> answer(int socket, const Message& reply);

  /// After it is switched off, look once more: the client may not have rung.
  void set_watched(bool watched) { page().watched.store(watched ? 1 : 0); }
  /// Whether the client that was last answered can run while the daemon does.
  [[nodiscard]] bool client_runs_elsewhere() const;

 private:
  [[nodiscard]] MailboxPage& page() const { return *reinterpret_cast<MailboxPage*>(page_.data()); }

  Mapping page_;
  UniqueFd bell_;
  /// A request has been taken and not answered.
  bool serving_ = false;
};

/// The client's end. It is as safe inside the preload library as socket.hpp is.
class MailboxClient {
 public:
  /// Asks for the mailbox of the connection `socket`, which must outlive it. `keep` may move the
  /// one descriptor that stays open.
  static Result<MailboxClient> open(int socket, UniqueFd (*keep)(UniqueFd));

  /// As `call` in socket.hpp.
  Result<Message> call(const Message& request);
  [[nodiscard]] bool daemon_has_gone();
  [[nodiscard]] UniqueFd& bell() { return bell_; }
  void renumber_socket(int socket) { socket_ = socket; }

 private:
  [[nodiscard]] MailboxPage& page() const { return *reinterpret_cast<MailboxPage*>(page_.data()); }
  Result<MailboxPage::Turn> await_answer();

  int socket_ = -1;
  Mapping page_;
  UniqueFd bell_;
  EagerWait eager_;
  /// The daemon was alive after this.
  Instant alive_at_{};
  bool gone_ = false;
};

}  // namespace softhca::control
