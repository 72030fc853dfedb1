// Waiting for descriptors, or until an instant.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <span>

#include "base/system.hpp"

namespace softhca::daemon {

class Poller {
 public:
  /// Reserved for the poller's own timer; such events can be ignored.
  static constexpr std::uint64_t timer_token = 0;

  static Result<Poller> create();

  Result<> watch(int fd, std::uint64_t token, std::uint32_t events = EPOLLIN);
  /// Closing is not enough while another process has the same open file.
  void forget(int fd);

  /// Readable when `wait` has something, so that one poller can watch another.
  [[nodiscard]] int descriptor() const { return epoll_.get(); }

  /// May return early with nothing. The events last until the next call.
  std::span<const epoll_event> wait(Instant now, Instant deadline);

 private:
  UniqueFd epoll_;
  UniqueFd timer_;
  Instant alarm_ = never;
  std::array<epoll_event, 128> events_{};
};

}  // namespace softhca::daemon
