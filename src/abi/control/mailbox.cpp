#include "abi/control/mailbox.hpp"

#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "abi/control/socket.hpp"
#include "base/result.hpp"

namespace softhca::control {
namespace {

using Turn = MailboxPage::Turn;

/// A daemon that has died wakes nobody, so a sleeper looks at the socket this often.
constexpr timespec longest_sleep{.tv_nsec = 20'000'000};
/// No process can be seen to have ended this soon after it last ran.
constexpr Duration shortest_death = std::chrono::microseconds(100);

bool is_question(Turn turn) { return turn == Turn::asked || turn == Turn::asked_and_asleep; }

bool fits(const Message& message) {
  return message.descriptors.empty() && message.body.size() <= sizeof(MailboxPage::body);
}

void put(MailboxPage& page, const Message& message) {
  page.header = message.header;
  page.body_size.store(static_cast<std::uint32_t>(message.body.size()), std::memory_order_relaxed);
  std::ranges::copy(message.body, page.body.begin());
}

Result<Message> copy_from(const MailboxPage& page) {
  const std::uint32_t size = page.body_size.load(std::memory_order_relaxed);
  if (size > page.body.size()) return refuse(reasons::SystemError{EBADMSG});
  return Message{.header = page.header, .body = Bytes(page.body.data(), page.body.data() + size)};
}

}  // namespace

Result<Mailbox> Mailbox::create(Message& reply) {
  SOFTHCA_LET(file, make_shared_file("softhca-mailbox", sizeof(MailboxPage)));
  SOFTHCA_LET(mapping, Mapping::of_file(file.get(), 0, sizeof(MailboxPage)));
  Mailbox mailbox;
  mailbox.page_ = std::move(mapping);
  mailbox.bell_ = UniqueFd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!mailbox.bell_) return refuse_with_errno();
  reply.descriptors.push_back(std::move(file));
  if (!reply.descriptors.emplace_back(duplicate(mailbox.bell()))) return refuse_with_errno();
  return mailbox;
}

bool Mailbox::has_request() const { return !serving_ && is_question(page().turn.load()); }

Result<Message> Mailbox::take() {
  serving_ = true;
  return copy_from(page());
}

Result<> Mailbox::answer(int socket, const Message& reply) {
  serving_ = false;
  if (fits(reply)) {
    put(page(), reply);
  } else {
    SOFTHCA_TRY(send(socket, reply));
  }
  page().daemon_cpu.store(::sched_getcpu(), std::memory_order_relaxed);
  const Turn before = page().turn.exchange(fits(reply) ? Turn::answered : Turn::answered_by_socket);
  if (before == Turn::asked_and_asleep) ::syscall(SYS_futex, &page().turn, FUTEX_WAKE, 1L);
  return {};
}

bool Mailbox::client_runs_elsewhere() const {
  return page().client_cpu.load(std::memory_order_relaxed) != ::sched_getcpu();
}

Result<MailboxClient> MailboxClient::open(int socket, UniqueFd (*keep)(UniqueFd)) {
  SOFTHCA_LET(reply, control::call(socket, {.header = {.request = Request::open_mailbox}}));
  if (reply.header.error != 0) return refuse(reasons::SystemError{reply.header.error});
  if (reply.descriptors.size() != 2) return refuse(reasons::DeviceFailed{});
  SOFTHCA_LET(mapping, Mapping::of_file(reply.descriptors[0].get(), 0, sizeof(MailboxPage)));
  MailboxClient client;
  client.socket_ = socket;
  client.page_ = std::move(mapping);
  client.bell_ = keep(std::move(reply.descriptors[1]));
  return client;
}

bool MailboxClient::daemon_has_gone() {
  if (!gone_ && monotonic_now() < alive_at_ + shortest_death) return false;
  pollfd socket{.fd = socket_};
  timespec at_once{};
  gone_ = gone_ || ::syscall(SYS_ppoll, &socket, 1L, &at_once, nullptr, 0L) > 0;
  return gone_;
}

Result<Message> MailboxClient::call(const Message& request) {
  if (gone_) return refuse(reasons::DeviceFailed{});
  if (!fits(request)) return control::call(socket_, request);
  put(page(), request);
  page().client_cpu.store(::sched_getcpu(), std::memory_order_relaxed);
  // The daemon stores `watched` and then loads `turn`, so one of us sees the other's store.
  page().turn.store(Turn::asked);
  if (page().watched.load() == 0) {
    const eventfd_t one = 1;
    if (::syscall(SYS_write, bell_.get(), &one, sizeof one) < 0) {
      // The program has closed it behind our back, and the request can no longer be withdrawn.
      gone_ = true;
      return refuse(reasons::DeviceFailed{});
    }
  }
  const Instant asked_at = monotonic_now();
  SOFTHCA_LET(turn, await_answer());
  alive_at_ = asked_at;
  return turn == Turn::answered ? copy_from(page()) : receive(socket_);
}

Result<Turn> MailboxClient::await_answer() {
  std::atomic<Turn>& turn = page().turn;
  if (page().daemon_cpu.load(std::memory_order_relaxed) != ::sched_getcpu()) {
    eager_.poll([&] { return !is_question(turn.load(std::memory_order_relaxed)); });
  }
  Turn seen = Turn::asked;
  if (!turn.compare_exchange_strong(seen, Turn::asked_and_asleep)) return seen;
  for (;;) {
    ::syscall(SYS_futex, &turn, FUTEX_WAIT, Turn::asked_and_asleep, &longest_sleep);
    // Its last act may have been to answer.
    const bool gone = is_question(turn.load()) && daemon_has_gone();
    if (seen = turn.load(); !is_question(seen)) return seen;
    if (gone) return refuse(reasons::DeviceFailed{});
  }
}

}  // namespace softhca::control
