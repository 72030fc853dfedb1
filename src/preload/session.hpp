// This process's membership of its fabric: the connections to the daemon, and its engine.
// It begins when the process first opens a device, and the child of a fork starts without one.
#pragma once

#include <map>
#include <mutex>

#include "abi/control/mailbox.hpp"
#include "engine/engine.hpp"
#include "preload/page_ledger.hpp"
#include "preload/query_cache.hpp"

namespace softhca::preload {

/// An object that holds pages.
struct Holder {
  control::FileId file;
  ObjectKind kind;
  std::uint32_t handle;

  auto operator<=>(const Holder&) const = default;
};

class Session final : private engine::Surroundings {
 public:
  /// Commands take turns; this also guards the ledger. It is held across fork.
  static std::mutex& mutex();
  /// With the mutex held.
  static Result<Session*> join();
  /// Null if there is none.
  static Session* current() { return current_.load(std::memory_order_acquire); }
  /// False in the child of a vfork, which shares the session's memory and not its descriptors.
  static bool owned_by_this_process();

  /// With the mutex held. The reply's error becomes a refusal.
  Result<control::Message> call(const control::Message& request);
  /// The same for a uverbs command, which an earlier answer may serve.
  Result<control::Message> call(const control::Message& request, std::uint32_t adapter,
                                const uverbs::Command& command);
  /// From any thread and under any lock, on a connection whose requests are never deferred.
  Result<control::Message> look_up(const control::Message& request);
  PageLedger& ledger() { return *ledger_; }
  std::map<Holder, std::vector<PageHold>> holds;
  /// What came with the last reply to an rdma_cm command; see abi/ucma/prefetched_answers.hpp.
  struct PrefetchedAnswers {
    control::FileId file{};
    Instant until;
    Bytes answers;
  } prefetched;

  engine::Engine& engine() { return *engine_; }
  [[nodiscard]] adapter::AdapterState& adapter(std::uint32_t index) const {
    return fabric_.adapters()[index];
  }

  void add_to_channel(adapter::ChannelId channel, adapter::Cqn cq);
  void forget_channel(adapter::ChannelId channel);
  /// The user handle of the CQ whose event is next.
  std::optional<std::uint64_t> take_cq_event(std::uint32_t adapter, adapter::ChannelId channel);

 private:
  Result<> attach();
  Result<control::Message> look_up(control::Request what, Bytes body);
  Result<memory::SpaceHandles> fetch_space(ProcessId process);
  static void prepare_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();

  Instant now() override { return monotonic_now(); }
  void wake_owner() override;
  void signal(adapter::ChannelId channel) override;
  void report(const engine::Incident& incident) override;
  void tell(ProcessId reader, engine::Tone tone, std::string_view text) override;

  static inline constinit std::atomic<Session*> current_{nullptr};

  UniqueFd commands_;
  control::MailboxClient mailbox_;
  QueryCache queries_;
  /// A second connection, since a command may be waiting for the very thread that needs a look-up.
  UniqueFd look_ups_;
  std::mutex look_up_mutex_;
  UniqueFd wake_;
  adapter::SharedFabric fabric_;
  std::optional<memory::Spaces> spaces_;
  std::optional<engine::Engine> engine_;
  std::optional<PageLedger> ledger_;

  std::mutex writers_mutex_;
  std::map<adapter::ChannelId, UniqueFd> channel_writers_;
  std::mutex channels_mutex_;
  std::map<adapter::ChannelId, std::vector<adapter::Cqn>> channel_cqs_;
};

}  // namespace softhca::preload
