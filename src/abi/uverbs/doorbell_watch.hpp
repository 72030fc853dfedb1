// The daemon's executor for one context's doorbells that no hook hears: those of direct verbs, and
// of a pointer to post_send that the program took early.
//
// Only the doorbell records say what is posted. The doorbell page is a sign of life, which saves
// walking the queues, and with an alarm (abi/control/doorbell_alarms.hpp) saves looking at all.
#pragma once

#include <vector>

#include "adapter/queue_pair.hpp"
#include "engine/engine.hpp"

namespace softhca::uverbs {

class DoorbellWatch {
 public:
  /// `pages` is empty if the model has none.
  DoorbellWatch(engine::Engine& engine, adapter::Context& context, Mapping pages)
      : engine_(engine), context_(context), pages_(std::move(pages)) {}
  DoorbellWatch(const DoorbellWatch&) = delete;
  DoorbellWatch& operator=(const DoorbellWatch&) = delete;
  ~DoorbellWatch();

  /// For a mapping of the first page, which lies at `address` in the program.
  void add_alarm(UniqueFd alarm, std::uint64_t address);
  /// A command may have made a queue, or let one send.
  void note_command();
  /// Before a QP is changed or destroyed: hardware would have sent what was rung before that.
  void catch_up(adapter::Handle qp);
  /// Returns when to call it again.
  Instant look(Instant now);
  /// Whether a doorbell has been rung since the last call.
  bool take_activity() { return std::exchange(active_, false); }

 private:
  /// What a walk has found out about the program's doorbells, from the least to the most urgent.
  enum class Habit : std::uint8_t { heard, unknown, unheard };

  /// A request that lay in its queue at the last look, and may have been on its way to a hook.
  struct Suspect {
    adapter::Handle qp;
    std::uint32_t position;
    Instant since;
  };

  adapter::Doorbells take_doorbells();
  bool serve_sends();
  bool serve_send(const adapter::QueuePair& qp);
  bool serve_suspects();
  bool serve_arms();
  void flush_late_receives();
  std::optional<std::uint32_t> waiting_request(adapter::QpRecord& qp);
  [[nodiscard]] bool expects_unheard() const;
  void fall_asleep();
  [[nodiscard]] bool page_is_back() const;

  engine::Engine& engine_;
  adapter::Context& context_;
  Mapping pages_;
  std::vector<UniqueFd> alarms_;
  std::vector<Suspect> suspects_;
  Instant next_look_{}, last_look_{}, next_flush_{};
  Instant eager_until_{}, last_ring_{};
  Habit sends_ = Habit::unknown, arms_ = Habit::heard;
  /// What the next look has to walk, whatever the page says.
  adapter::Doorbells owed_;
  /// Since the last command: looks which found that a hook had done the work.
  unsigned needless_looks_ = 0;
  /// How often the page has come back with no alarm, through a mapping that has none.
  unsigned missed_alarms_ = 0;
  /// The page is away, and must not be touched.
  bool asleep_ = false;
  bool active_ = false;
  std::uint64_t seen_packets_ = 0;
};

}  // namespace softhca::uverbs
