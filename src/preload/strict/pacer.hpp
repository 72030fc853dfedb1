// When posted work runs. A QP is held by its own resume timer: the program's polls let it go early,
// which the seed decides, and the daemon runs the timer for a program that does not poll.
#pragma once

#include <functional>

#include "engine/engine.hpp"
#include "preload/strict/shadow.hpp"

namespace softhca::preload::strict {

class Pacer {
 public:
  /// `look` is called just before a QP's held requests run.
  Pacer(engine::Engine& engine, Checks checks, std::function<void(ShadowQp&)> look)
      : engine_(engine), checks_(checks), look_(std::move(look)) {}

  /// Before a post: its doorbell will start nothing.
  void hold(ShadowQp& qp);
  /// The requests run now; their completions may still come late.
  void hurry(ShadowQp& qp);
  /// After each poll of any CQ.
  void tick(bool received);
  /// Everything runs and completes now.
  void finish(ShadowQp& qp);
  void finish_all();
  void forget(const ShadowQp& qp);

  /// Changes what the QP's requester will do, unless its lock is busy: then it is false.
  template <class Change>
  bool instruct(ShadowQp& qp, Change change) {
    const Locked locked(qp.record.sending.lock, engine_.site().locker);
    if (locked && qp.alive()) change(qp.record.sending.state);
    return static_cast<bool>(locked);
  }

 private:
  /// What ends a hold before its time.
  enum class Cue : std::uint8_t { polls, receive, nothing };
  struct Held {
    ShadowQp* qp;
    Cue cue;
    std::uint64_t polls_left;
    Instant until;
  };

  std::uint64_t draw_polls(ShadowQp& qp);
  void drop_expired(Instant now);
  void release(ShadowQp& qp);

  engine::Engine& engine_;
  Checks checks_;
  std::function<void(ShadowQp&)> look_;
  std::vector<Held> held_;
  /// How long a QP is held at most. It shrinks for a program that waits without polling.
  Duration patience_ = std::chrono::milliseconds(50);
};

}  // namespace softhca::preload::strict
