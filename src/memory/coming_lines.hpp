// The cache lines that this thread's next post will probably write, while a peer spins on them.
// Getting them takes longer than the provider's post and all checks, so it begins before those.
#pragma once

#include "base/shared_lock.hpp"

namespace softhca::memory {

/// A wrong or stale address does no harm.
struct ComingLines {
  const std::byte* first = nullptr;
  const std::byte* last = nullptr;
  /// The peer's next receive WQE, which the post reads. A peer with a full ring reposts into the
  /// same line before it replies, so this is asked for when a message arrives.
  const std::byte* receive = nullptr;

  void ask_for() const {
    if (first == nullptr) return;
    prefetch_to_write(first);
    prefetch_to_write(last);
  }
};

[[gnu::tls_model("initial-exec")]] inline thread_local constinit ComingLines coming_lines;

}  // namespace softhca::memory
