// Touching the pages of a file that anybody may truncate, without dying of SIGBUS.
// A handler is installed when a process first needs one, and steps back for every other SIGBUS.
#pragma once

#include <csetjmp>

namespace softhca::memory {

namespace bus_errors {

/// False in a thread that blocks the signal.
bool can_be_caught();
/// Call it before the program asks for its action for SIGBUS, or changes it.
void restore_programs_action();
/// Call it when the program changes this thread's signal mask.
void forget_mask();

/// Where this thread goes on after a SIGBUS.
[[gnu::tls_model("initial-exec")]] inline thread_local constinit sigjmp_buf* landing = nullptr;

template <class Access>
[[gnu::noinline]] bool survive(const Access& access) {
  sigjmp_buf here;
  sigjmp_buf* const outer = landing;
  if (sigsetjmp(here, 0) != 0) {
    landing = outer;
    return false;
  }
  landing = &here;
  asm volatile("" : : : "memory");
  access();
  asm volatile("" : : : "memory");
  landing = outer;
  return true;
}

}  // namespace bus_errors

/// Runs `access`, which owns nothing. False if it met the end of a file, or could have.
template <class Access>
bool touch(bool may_fault, const Access& access) {
  if (may_fault) return bus_errors::can_be_caught() && bus_errors::survive(access);
  access();
  return true;
}

}  // namespace softhca::memory
