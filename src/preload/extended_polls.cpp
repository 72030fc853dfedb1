#include "preload/extended_polls.hpp"

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "base/bytes.hpp"
#include "preload/daemon_death.hpp"

namespace softhca::preload {
namespace {

using StartPoll = decltype(ibv_cq_ex::start_poll);

/// A provider has one or two such functions. Each gets a wrapper of its own, which finds it
/// without a search.
constexpr std::size_t most_start_polls = 8;
constinit std::array<std::atomic<StartPoll>, most_start_polls> start_polls{};

template <std::size_t Slot>
int start_poll_of(ibv_cq_ex* cq, ibv_poll_cq_attr* attributes) {
  constexpr unsigned empty_polls_per_look = 512;
  [[gnu::tls_model("initial-exec")]] static thread_local constinit unsigned empty_polls = 0;
  const int result = start_polls[Slot].load(std::memory_order_relaxed)(cq, attributes);
  if (result == ENOENT && ++empty_polls % empty_polls_per_look == 0) face_daemons_death();
  return result;
}

template <std::size_t Slot = 0>
StartPoll wrapper_of(StartPoll provided) {
  if constexpr (Slot == most_start_polls) {
    return provided;
  } else {
    if (provided == start_poll_of<Slot>) return provided;
    StartPoll taken = nullptr;
    const bool found =
        start_polls[Slot].compare_exchange_strong(taken, provided) || taken == provided;
    return found ? start_poll_of<Slot> : wrapper_of<Slot + 1>(provided);
  }
}

StartPoll& start_poll_in(std::uint64_t cq) {
  return reinterpret_cast<ibv_cq_ex*>(pointer_to(cq))->start_poll;
}

}  // namespace

void clear_polls_of(std::uint64_t cq) { start_poll_in(cq) = nullptr; }

void watch_polls_of(std::uint64_t cq) {
  StartPoll& start_poll = start_poll_in(cq);
  if (start_poll == nullptr) return;
  // Another thread may be polling.
  if (const StartPoll wrapper = wrapper_of(start_poll); wrapper != start_poll) start_poll = wrapper;
}

}  // namespace softhca::preload
