// Lets the thread that reads an rdma_cm channel take an id's events before the id is destroyed.
//
// A thread that has seen the channel readable goes on to a blocking read. If the event is purged in
// between, it blocks for ever. On hardware a tear-down takes milliseconds, so the reader always
// wins, and programs rely on it: rping of rdma-core 65 would hang in pthread_join.
#pragma once

#include <ctime>
#include <optional>

#include "abi/control/protocol.hpp"

namespace softhca::preload {

/// The calling thread enters or leaves a request for the channel's next event.
void note_event_reader(control::FileId channel, bool reading);

/// One command's patience with a channel's reader. Plain data.
class ReaderCourtesy {
 public:
  explicit ReaderCourtesy(control::FileId channel) : channel_(channel) {}

  /// Whether another thread reads the channel, and is still worth waiting for.
  [[nodiscard]] bool owed() const;
  /// Naps. It gives the reader up if that sleeps elsewhere, is busy with other work, or has ended.
  void wait();

 private:
  control::FileId channel_;
  std::optional<Instant> began_;
  Duration readers_time_at_first_{};
  unsigned looks_asleep_ = 0;
};

}  // namespace softhca::preload
