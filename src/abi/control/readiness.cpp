#include "abi/control/readiness.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>

#include <array>
#include <string>

#include "base/result.hpp"

namespace softhca::control {

Result<Readiness> Readiness::create() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) return refuse_with_errno();
  Readiness readiness;
  readiness.reader_ = UniqueFd(ends[0]);
  const UniqueFd write_only(ends[1]);
  const std::string path = "/proc/self/fd/" + std::to_string(ends[1]);
  readiness.writer_ = open_file(path.c_str(), O_RDWR | O_NONBLOCK);
  if (!readiness.writer_) return refuse_with_errno();
  return readiness;
}

bool Readiness::add_token(int writer) {
  const char token = 0;
  return ::syscall(SYS_write, writer, &token, sizeof token) >= 0 || errno != EBADF;
}

void Readiness::take_tokens(std::size_t count) {
  std::array<char, 4096> tokens{};
  while (count != 0) {
    const long taken = ::syscall(SYS_read, writer(), tokens.data(), std::min(count, tokens.size()));
    if (taken <= 0) return;
    count -= taken;
  }
}

void Readiness::keep_a_token() const {
  int tokens = 0;
  ::ioctl(writer(), FIONREAD, &tokens);
  if (tokens == 0) added();
}

void Readiness::removed(std::size_t remaining) {
  int tokens = 0;
  ::ioctl(writer(), FIONREAD, &tokens);
  if (static_cast<std::size_t>(tokens) > remaining) take_tokens(tokens - remaining);
  // The pipe may have been too full for some.
  if (tokens == 0 && remaining != 0) added();
}

}  // namespace softhca::control
