#include "abi/control/doorbell_alarms.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>

#include <array>
#include <span>

namespace softhca::control {
namespace {

/// An event names its descriptor and its page, so that answering it needs no table and no `read`.
/// The watcher could otherwise read from a number that the daemon has just given to a socket.
constexpr unsigned descriptor_bits = 20;

bool ask(int alarm, unsigned long request, void* argument) {
  return ::syscall(SYS_ioctl, alarm, request, argument) == 0;
}

}  // namespace

UniqueFd make_alarm(std::uint64_t page) {
  // Without this flag only a privileged process gets one. Linux before 5.11 does not know it.
  constexpr int user_mode_only = 1;
  long made = ::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | user_mode_only);
  if (made < 0 && errno == EINVAL) made = ::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK);
  UniqueFd alarm(static_cast<int>(made));
  uffdio_api api{.api = UFFD_API};
  uffdio_register missing{.range = {page, page_size()}, .mode = UFFDIO_REGISTER_MODE_MISSING};
  const bool set =
      alarm && ask(alarm.get(), UFFDIO_API, &api) && ask(alarm.get(), UFFDIO_REGISTER, &missing);
  return set ? std::move(alarm) : UniqueFd();
}

DoorbellAlarms::DoorbellAlarms()
    : rung_(::epoll_create1(EPOLL_CLOEXEC)),
      rung_for_watcher_(::epoll_create1(EPOLL_CLOEXEC)),
      answered_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

DoorbellAlarms& DoorbellAlarms::of_daemon() {
  // Never destroyed, since contexts outlast the daemon's orderly end.
  static auto* const alarms = new DoorbellAlarms;
  return *alarms;
}

bool DoorbellAlarms::add(int alarm, std::uint64_t page, std::function<void()> on_ring) {
  // Edge-triggered, so that a descriptor which is something else cannot make the daemon spin.
  epoll_event event{.events = EPOLLIN | EPOLLET,
                    .data = {.u64 = page / page_size() << descriptor_bits | alarm}};
  if (alarm >> descriptor_bits != 0 || !answered_ ||
      ::epoll_ctl(rung(), EPOLL_CTL_ADD, alarm, &event) != 0 ||
      ::epoll_ctl(rung_for_watcher(), EPOLL_CTL_ADD, alarm, &event) != 0) {
    remove(alarm);
    return false;
  }
  listeners_[alarm] = std::move(on_ring);
  return true;
}

void DoorbellAlarms::remove(int alarm) {
  for (const int ring : {rung(), rung_for_watcher()})
    ::epoll_ctl(ring, EPOLL_CTL_DEL, alarm, nullptr);
  listeners_.erase(alarm);
}

void DoorbellAlarms::answer_each(int ring, const std::function<void(int)>& first) const {
  std::array<epoll_event, 64> events;
  const int count = ::epoll_wait(ring, events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(count > 0 ? count : 0)) {
    const auto alarm = static_cast<int>(event.data.u64 % (1U << descriptor_bits));
    first(alarm);
    uffdio_zeropage fill{.range = {(event.data.u64 >> descriptor_bits) * page_size(), page_size()}};
    // It fails if the page is back already.
    if (!ask(alarm, UFFDIO_ZEROPAGE, &fill)) ask(alarm, UFFDIO_WAKE, &fill.range);
  }
}

void DoorbellAlarms::serve() {
  if (eventfd_t count = 0; ::eventfd_read(answered(), &count) == 0) {
    for (const auto& [alarm, listener] : listeners_) listener();
  }
  answer_each(rung(), [&](int alarm) {
    if (const auto found = listeners_.find(alarm); found != listeners_.end()) found->second();
  });
}

void DoorbellAlarms::answer_for_daemon() const {
  answer_each(rung_for_watcher(), [&](int /*alarm*/) { ::eventfd_write(answered(), 1); });
}

}  // namespace softhca::control
