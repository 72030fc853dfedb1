// The program's side of doorbells that no hook hears. The daemon serves them in any case (see
// abi/uverbs/doorbell_watch.hpp), and both of these only make that quicker.
#pragma once

#include <atomic>
#include <vector>

#include "engine/engine.hpp"
#include "preload/descriptors.hpp"

namespace softhca::preload {

class Session;

/// The provider has mapped the first page of the device file. With the session's mutex held.
void add_doorbell_alarm(Session& session, const OpenFile& file, std::uint64_t address);

/// Keeps pollers off this process's queues while a command runs, after which some may be gone.
class PollerGate {
 public:
  /// With the session's mutex held.
  void close();
  void open() { ++epoch_; }

 private:
  friend class DirectPoller;

  /// Odd while it is closed.
  std::atomic<std::uint32_t> epoch_ = 2;
  std::atomic<std::uint32_t> inside_ = 0;
};

/// Runs what this process has posted with direct verbs, for a library that has a place in its
/// progress loop for that. For one thread at a time.
class DirectPoller {
 public:
  /// How many QPs have moved on.
  unsigned poll();

 private:
  struct Queue {
    adapter::AdapterState* adapter;
    adapter::QpRecord* qp;
    const adapter::Codec* codec;
    adapter::RingView ring;
  };

  void find_queues(engine::Engine& engine);
  static bool serve(engine::Engine& engine, const Queue& queue);

  const Session* session_ = nullptr;
  std::uint32_t epoch_ = 0;
  std::vector<Queue> queues_;
  std::size_t offers_ = 0;
  std::size_t next_ = 0;
};

}  // namespace softhca::preload
