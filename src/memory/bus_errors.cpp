#include "memory/bus_errors.hpp"

#include <atomic>
#include <csignal>
#include <cstdint>

#include "base/system.hpp"

// glibc's other name for sigaction, which the preload library does not hook.
extern "C" int __sigaction(int signal, const struct sigaction* action,
                           struct sigaction* former) noexcept;

namespace softhca::memory::bus_errors {
namespace {

enum class Handler : std::uint8_t { programs, changing, ours };
enum class Mask : std::uint8_t { unknown, blocked, open };

constinit std::atomic<Handler> handler{Handler::programs};
struct sigaction programs_action;
[[gnu::tls_model("initial-exec")]] thread_local constinit Mask mask = Mask::unknown;

void on_bus_error(int signal, siginfo_t* details, void* /*context*/) {
  const bool is_fault = details->si_code > 0 && details->si_code != BUS_MCEERR_AO;
  if (is_fault && landing != nullptr) siglongjmp(*landing, 1);
  // A fault happens again by itself, and then takes the program's action.
  const int saved = errno;
  restore_programs_action();
  if (!is_fault) {
    ::syscall(SYS_rt_tgsigqueueinfo, ::syscall(SYS_getpid), ::syscall(SYS_gettid), signal, details);
  }
  errno = saved;
}

[[gnu::cold, gnu::noinline]] bool prepare() {
  if (mask == Mask::unknown) {
    std::uint64_t blocked = 0;
    ::syscall(SYS_rt_sigprocmask, SIG_BLOCK, nullptr, &blocked, sizeof blocked);
    mask = (blocked >> (SIGBUS - 1) & 1) != 0 ? Mask::blocked : Mask::open;
  }
  if (mask == Mask::blocked) return false;
  if (Handler was = Handler::programs; handler.compare_exchange_strong(was, Handler::changing)) {
    struct sigaction ours {};
    ours.sa_sigaction = on_bus_error;
    // The jump out of the handler leaves the mask as it is.
    ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART;
    __sigaction(SIGBUS, &ours, &programs_action);
    handler.store(Handler::ours);
  }
  return handler.load() == Handler::ours;
}

}  // namespace

bool can_be_caught() {
  return (mask == Mask::open && handler.load(std::memory_order_relaxed) == Handler::ours) ||
         prepare();
}

void restore_programs_action() {
  if (Handler was = Handler::ours; handler.compare_exchange_strong(was, Handler::changing)) {
    __sigaction(SIGBUS, &programs_action, nullptr);
    handler.store(Handler::programs);
  }
}

void forget_mask() { mask = Mask::unknown; }

}  // namespace softhca::memory::bus_errors
