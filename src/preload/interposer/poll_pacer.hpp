// One thread's manners in polling. The thread that posts does the adapter's work, so a poller can
// get in the adapter's way: by keeping a core from it, or the cache line that it is about to write.
#pragma once

#include <cstdint>

namespace softhca::preload::interposer {

class PollPacer {
 public:
  void note_send() { run_ = 0; }

  void before_poll() {
    if (run_ == pause_due) [[unlikely]] {
      let_a_batch_form();
    }
  }

  /// After a poll that has found something. `caught_up`: there was no more.
  void note_completions(std::uint32_t receives, bool caught_up) {
    empty_polls_ = 0;
    run_ += receives;
    if (caught_up && run_ >= long_run) note_caught_up();
  }

  /// True if the thread has given its core away. "Empty" may then be long out of date, and the
  /// caller polls again: a program that next learns of its peer's end would drop the last CQEs.
  bool note_empty_poll() {
    if (run_ >= long_run) [[unlikely]] {
      note_caught_up();
    }
    return ++empty_polls_ % gap == 0 && note_gap();
  }

  /// True now and then. The period is odd, so that it comes to each of the CQs polled in turn.
  bool note_waiting() { return ++waits_ % 61 == 0; }

 private:
  static constexpr std::uint64_t long_run = 16;
  static constexpr std::uint64_t least_batch = 3;
  /// So many empty polls in a row end a run.
  static constexpr unsigned gap = 64;
  /// Added to `run_` by a pause.
  static constexpr std::uint64_t paused = 1ULL << 62;
  static constexpr std::uint64_t pause_due = UINT64_MAX;

  /// Reading each CQE of a one-way stream as it lands costs the sender a cache miss for every
  /// message. So its reader pauses when it has caught up, for as long as that brings batches.
  void note_caught_up() { run_ = run_ >= paused && run_ < paused + least_batch ? 0 : pause_due; }
  void let_a_batch_form();
  bool note_gap();

  /// Receives in quick succession, with no send between them. One word, since each post clears it.
  std::uint64_t run_ = 0;
  unsigned empty_polls_ = 0;
  unsigned waits_ = 0;
};

[[gnu::tls_model("initial-exec")]] inline thread_local constinit PollPacer pacer;

}  // namespace softhca::preload::interposer
