// Streams of short writes or reads that each take a system call. The posts of such a stream are
// held back, so that one call carries many. An empty poll, arming, a command or a post to another
// QP releases them, and the fabric's owner does so if none of those comes.
#pragma once

#include <cstdint>

#include "base/system.hpp"

namespace softhca::engine {

/// What one QP's sender knows of its own habits. All zero is no stream.
struct Stream {
  /// The longest that a post is held.
  static constexpr Duration longest_hold = std::chrono::milliseconds(4);

  /// Its latest WQEs were of that kind.
  bool costly;
  /// Grows with each post that follows the one before at once, and shrinks with the others.
  std::uint32_t run;
  /// How many posts are held, and the position of their first WQE.
  std::uint32_t held, first_held;
  std::uint32_t batches;
  /// When the first of those came; or, if none is held, when the last post ended.
  Instant since;
};

}  // namespace softhca::engine
