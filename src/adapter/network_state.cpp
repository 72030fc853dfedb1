#include "adapter/network_state.hpp"

#include <cstdlib>

#include "base/system.hpp"

namespace softhca::adapter {

std::uint32_t secret_number() {
  std::uint32_t number = 0;
  // So few bytes come whole, and fail only if a signal arrives before the kernel has entropy.
  while (::syscall(SYS_getrandom, &number, sizeof number, 0) != sizeof number) {
    if (errno != EINTR) std::abort();
  }
  return number;
}

void NetworkState::open() {
  constexpr unsigned host_number_bits = 23;
  listening = true;
  host_number = secret_number() % (1U << host_number_bits);
}

}  // namespace softhca::adapter
