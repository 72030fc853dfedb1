#include "daemon/poller.hpp"

#include <sys/timerfd.h>

#include "base/result.hpp"

namespace softhca::daemon {

Result<Poller> Poller::create() {
  Poller poller;
  poller.epoll_ = UniqueFd(::epoll_create1(EPOLL_CLOEXEC));
  poller.timer_ = UniqueFd(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  if (!poller.epoll_ || !poller.timer_) return refuse_with_errno();
  // Edge-triggered, so that it never has to be read.
  SOFTHCA_TRY(poller.watch(poller.timer_.get(), timer_token, EPOLLIN | EPOLLET));
  return poller;
}

Result<> Poller::watch(int fd, std::uint64_t token, std::uint32_t events) {
  epoll_event event{.events = events, .data = {.u64 = token}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) return refuse_with_errno();
  return {};
}

void Poller::forget(int fd) { ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::span<const epoll_event> Poller::wait(Instant now, Instant deadline) {
  if (alarm_ <= now) alarm_ = never;
  const bool due = deadline <= now;
  // An alarm that is too early costs one idle turn; moving it would cost a call per request.
  if (!due && deadline < alarm_) {
    const std::int64_t nanoseconds = deadline.time_since_epoch().count();
    const itimerspec setting{.it_value = {.tv_sec = nanoseconds / std::nano::den,
                                          .tv_nsec = nanoseconds % std::nano::den}};
    ::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
    alarm_ = deadline;
  }
  const int count =
      ::epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()), due ? 0 : -1);
  return std::span(events_).first(count > 0 ? count : 0);
}

}  // namespace softhca::daemon
