// This process's membership of its fabric: the connections to the daemon, and its engine.
// It begins when the process first opens a device, and the child of a fork starts without one.
#pragma once

#include <map>
#include <mutex>

#include "abi/control/mailbox.hpp"
#include "adapter/channel_events.hpp"
#include "engine/engine.hpp"
#include "memory/copy_offer.hpp"
#include "memory/mappings/queue_pages.hpp"
#include "memory/mappings/registered_pages.hpp"
#include "preload/devices/query_cache.hpp"
#include "preload/direct_verbs.hpp"
#include "preload/file_shares.hpp"
#include "preload/forks.hpp"
#include "preload/inheritance.hpp"

namespace softhca::preload {

/// An object of the daemon, by its handle.
struct Holder {
  control::FileId file;
  ObjectKind kind;
  std::uint32_t handle;

  auto operator<=>(const Holder&) const = default;
};

/// What this process keeps for one.
struct Holding {
  std::vector<memory::QueuePages::Held> queues;
  /// The provider has still to read a ring that a resize has replaced, and a program its own.
  bool keeps_contents = false;
  /// Linux would have pinned the region's pages for reading only.
  bool read_only = false;
  /// Apart, because each QP has a holding and few objects have this.
  struct Memory {
    /// See MethodNeeds::memory.
    memory::AddressRange named;
    /// Of the device's memory, through which its region reaches it.
    Mapping view;
  };
  std::unique_ptr<Memory> special;
  memory::KeyEntry* region = nullptr;
  std::vector<memory::FileId> files;
  inheritance::Entry* object = nullptr;
};

class Session final : private engine::Surroundings, private memory::Directory {
 public:
  /// Commands take turns; this also guards the holdings and the queues' pages.
  static ProcessMutex& mutex();
  /// With the mutex held.
  static Result<Session*> join();
  /// Null if there is none.
  static Session* current() {
    forks::notice();
    return current_.load(std::memory_order_acquire);
  }
  /// The same for a poll, which also puts waiting messages in place, and lets go of peers' files
  /// that no key uses any more.
  static Session* tidy() {
    Session* session = current();
    if (session == nullptr) return nullptr;
    session->own_->place_waiting();
    session->spaces_->drop_closed_files();
    return session;
  }
  /// For a thread that has nothing else to do. True if it has done work that was waiting.
  bool use_idle_time() { return engine_->release_posts() || memory::look_for_offer(*own_); }
  /// Abandons the parent's, since its other threads may have been in the middle of it.
  static void after_fork_in_child();
  /// False in the child of a vfork, which shares the session's memory and not its descriptors.
  static bool owned_by_this_process();

  /// With the mutex held. The reply's error becomes a refusal.
  Result<control::Message> call(const control::Message& request);
  /// The same for a uverbs command, which an earlier answer may serve.
  Result<control::Message> call(const control::Message& request, std::uint32_t adapter,
                                const uverbs::Command& command);
  /// From any thread and under any lock, on a connection whose requests are never deferred.
  Result<control::Message> look_up(const control::Message& request);
  /// Gets back the descriptors that the program has closed without a call that a hook sees.
  void restore_descriptors();
  /// Goes on with a copy of one of its descriptors, whose number the program wants. The old one is
  /// left open for the caller.
  Result<> vacate(int number);

  [[nodiscard]] const memory::SpaceHandles& own() const { return own_->handles(); }
  memory::AddressMap& map() { return *map_; }
  memory::QueuePages& queue_pages() { return *queue_pages_; }
  memory::RegisteredPages& registered_pages() { return *registered_pages_; }
  std::map<Holder, Holding> holdings;
  PollerGate poller_gate;
  /// From now on the key of `holding.region` follows the pages of these areas.
  void follow_pages(Holding& holding, const std::vector<memory::Area>& areas);
  void release(const Holding& holding);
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
  long sample_cq_backlog(std::uint32_t adapter, adapter::ChannelId channel);

 private:
  Result<> attach();
  Result<control::Message> look_up(control::Request what, Bytes body);
  Result<> connect_for_commands();
  Result<> resume();

  Result<memory::SpaceHandles> find_process(ProcessId process) override;
  UniqueFd keep(UniqueFd descriptor) override;
  Result<memory::FileHandle> find_file(memory::FileId file) override;
  bool empty_slots(ProcessId process) override;
  bool is_stopped(ProcessId process) override;
  void report(const reasons::StaleKey& use) override;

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
  /// Null unless the fabric reaches other machines.
  UniqueFd* network_socket_ = nullptr;
  memory::Space* own_ = nullptr;
  std::optional<memory::AddressMap> map_;
  std::optional<memory::QueuePages> queue_pages_;
  std::optional<memory::RegisteredPages> registered_pages_;
  FileShares file_shares_{*this};

  /// Taken before `look_up_mutex_`.
  std::recursive_mutex writers_mutex_;
  std::map<adapter::ChannelId, UniqueFd> channel_writers_;
  std::mutex channels_mutex_;
  std::map<adapter::ChannelId, adapter::ChannelEvents> channels_;
};

}  // namespace softhca::preload
