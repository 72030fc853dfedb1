// What becomes of the engine's incidents: who is told, and when.
//
// Only the provider knows a request's wr_id, and only once the completion is polled. So where the
// preload library hears the polls, an error completion's explanation waits for them.
#pragma once

#include "abi/control/explaining.hpp"
#include "diagnose/journal.hpp"
#include "diagnose/scene.hpp"

namespace softhca::daemon {

class Incidents {
 public:
  /// How long an explanation waits for a poll, and how long a stall lasts before it is told.
  static constexpr Duration patience = std::chrono::milliseconds(500);

  Incidents(Scene& scene, Journal& journal) : scene_(scene), journal_(journal) {}

  /// `by_program`: a post has caused it, and not the daemon's own look at the QP.
  void report(const engine::Incident& incident, bool by_program);
  /// The QP has a request out, and a timer for it or none.
  void waits(const Qp& qp);
  void polled(const control::ErrorCompletion& completion);
  /// Says what was kept for a poll that will not come.
  void release(QpName qp);
  void release_all_of(ProcessId process);
  Instant step(Instant now);

  /// Since when its oldest request has made no progress, if that is known.
  [[nodiscard]] std::optional<Instant> stalled_since(const Qp& qp) const;

 private:
  /// An error completion that has not been polled.
  struct Kept {
    ProcessId reader;
    std::string_view operation;
    Qpn number;
    Status status;
    Lines cause;
    /// For a program that ends the QP and never looks.
    Tone tone_if_unseen;
    Instant due;
  };

  struct Stall {
    Psn psn;
    Instant since;
    bool told = false;
  };

  /// A receiver that was behind when it lost a datagram, and may yet catch up.
  struct Backlog {
    std::uint32_t consumed;
    ProcessId sender;
    Explanation explanation;
    Instant due;
  };

  void request_failed(const Qp& qp, const engine::Incident& incident);
  /// An SRD request has failed or is stalled.
  void troubled(const Qp& qp, const engine::Incident& incident);
  void request_flushed(const Qp& qp, const engine::Incident& incident, bool by_program);
  void posted_early(const Qp& qp, const engine::Incident& incident);
  void responder_failed(const Qp& qp, const engine::Incident& incident);
  void dropped(const std::optional<Qp>& sender, const engine::Incident& incident);
  void overrun(const engine::Incident& incident);

  void completes(const Qp& qp, adapter::Cqn cq, Kept kept, std::optional<std::uint64_t> id);
  void tell(const Kept& kept, Tone tone, std::optional<std::uint64_t> id);
  void note_error(const Qp& qp, const std::string& what, const Lines& cause, std::uint32_t count);
  /// False if the QP has moved on.
  bool check(QpName name, Stall& stall, Instant now);
  bool check(QpName name, Backlog& backlog, Instant now);
  void look_again_by(Instant when) { next_look_ = std::min(next_look_, when); }

  Scene& scene_;
  Journal& journal_;
  std::map<QpName, Kept> kept_;
  std::map<QpName, Stall> stalls_;
  std::map<QpName, Backlog> backlogs_;
  Instant next_look_ = never;
};

}  // namespace softhca::daemon
