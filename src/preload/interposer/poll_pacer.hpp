// One thread's manners in polling. The thread that posts does the adapter's work, so a poller can
// get in the adapter's way: by keeping a core from it, or the cache line that it is about to write.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace softhca::preload::interposer {

class PollPacer {
 public:
  void note_send() { stream_ = {}; }

  /// `poll_once` puts at most `most` completions into `completions`, and says how many.
  template <class Poll>
  int poll(int most, const ibv_wc* completions, Poll poll_once) {
    if (stream_.pause_due) [[unlikely]] {
      let_a_batch_form();
      stream_ = {.receives = long_run - least_batch, .paused = true};
    }
    const int polled = poll_once();
    if (polled > 0 && completions->status == IBV_WC_SUCCESS &&
        (completions->opcode & IBV_WC_RECV) != 0) {
      stream_.receives += polled;
    }
    if (polled < most) note_empty_queue();
    return gave_way(polled == 0) ? poll_once() : polled;
  }

  /// After each poll. If it has, "empty" may be long out of date, and the caller polls again: a
  /// program that next learns of its peer's end would drop the last completions.
  bool gave_way(bool poll_was_empty) {
    empty_polls_ = poll_was_empty ? empty_polls_ + 1 : 0;
    if (empty_polls_ != empty_polls_per_yield) [[likely]] {
      return false;
    }
    empty_polls_ = 0;
    give_way();
    return true;
  }

 private:
  /// Reading each entry of a one-way stream as it lands costs the sender a cache miss for every
  /// message. So its reader pauses when it has caught up, for as long as that brings batches.
  struct Stream {
    /// In quick succession, with no send between them.
    std::uint32_t receives = 0;
    bool pause_due = false;
    bool paused = false;
  };

  static constexpr std::uint32_t long_run = 16;
  static constexpr std::uint32_t least_batch = 3;
  /// So many empty polls in a row end a run.
  static constexpr unsigned gap = 64;
  static constexpr unsigned empty_polls_per_yield = 512;

  void note_empty_queue() {
    if (stream_.receives >= long_run) {
      stream_.pause_due = true;
    } else if (stream_.paused || empty_polls_ == gap) {
      stream_ = {};
    }
  }

  static void let_a_batch_form();
  static void give_way();

  Stream stream_;
  unsigned empty_polls_ = 0;
};

[[gnu::tls_model("initial-exec")]] inline thread_local constinit PollPacer pacer;

}  // namespace softhca::preload::interposer
