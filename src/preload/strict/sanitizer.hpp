// One process's strict mode: what it knows of the program's objects and requests, and the checks.
// Its parts: objects.cpp (their lives), commands.cpp (what a command may do wrong), posting.cpp,
// requests.cpp (what a request may do wrong), direct.cpp (posts that no hook sees), polling.cpp
// (completions and notification) and portability.cpp (what works only on some adapters).
//
// A provider holds its own locks across commands, so `mutex_` is never held across a call of it.
#pragma once

#include "abi/uverbs/requests.hpp"
#include "engine/strict.hpp"
#include "heapwatch/watch.hpp"
#include "preload/session.hpp"
#include "preload/strict/buffers.hpp"
#include "preload/strict/pacer.hpp"
#include "preload/strict/regions.hpp"
#include "preload/strict/reporter.hpp"

namespace softhca::preload::strict {

using adapter::Handle;

/// A completion that the program is about to see.
struct Polled {
  std::uint64_t id = 0;
  Status status{};
  /// An extended CQ need not say.
  std::optional<Qpn> qp;
  /// For a failed one, it is the sanitizer that says.
  bool is_receive = false;
  /// How much of a receive's buffer it has filled.
  std::optional<std::uint32_t> filled;
};

class Sanitizer final : public heapwatch::Listener {
 public:
  struct Call {
    const uverbs::Command& command;
    adapter::AdapterState& adapter;
    CallSite site;
    control::FileId file;
  };
  /// Has the provider post a batch, and says how many of its first requests that took.
  using Post = std::function<std::size_t()>;
  enum class Serialised : bool { by_us, by_provider };

  Sanitizer(Session& session, heapwatch::Watch& watch);
  /// Null before the process's first command.
  static Sanitizer* current();
  /// False in the child of a fork, which may have got it in the middle of a change.
  [[nodiscard]] bool is_own() const { return Session::current() == &session_; }

  [[nodiscard]] bool checks(Check check) const { return checks_.has(check); }
  [[nodiscard]] adapter::AdapterState& adapter(std::uint32_t index) const {
    return engine_.site().fabric.adapters()[index];
  }

  Result<> before(const Call& call);
  void after(const Call& call);
  void forget(control::FileId file);
  void note_cq_size(Handle cq, std::uint32_t entries);
  void destroying_address(const void* handle, const CallSite& site);

  void post_sends(Handle qp, Requests batch, Serialised serialised, const Post& post);
  void post_receives(Handle qp, Requests batch, const Post& post);
  void post_shared_receives(Handle srq, Requests batch, const Post& post);

  void admit_direct_posts(adapter::AdapterState& adapter, adapter::QpRecord& record);
  void polled_directly();

  void completed(Handle cq, std::span<Polled> completions);
  /// At the end of each poll, whether it has `found` something or not.
  void polled(Handle cq, bool found);
  void arming(Handle cq, const CallSite& site);

  void freeing(std::uint64_t begin, std::uint64_t end) override;
  void allocated(std::uint64_t begin, std::uint64_t end) override;
  void unmapped(std::uint64_t begin, std::uint64_t end, std::uint64_t epoch) override;
  void exiting() override;

 private:
  struct Object {
    control::FileId file;
    std::uint8_t adapter;
    /// A QP's number or a region's lkey.
    std::uint32_t number = 0;
    CallSite site;
    /// A region's, unless it is paged on demand.
    AddressRange pinned;
    /// The provider made it for itself.
    bool internal = false;
    /// The bytes of a queue that count as locked memory.
    std::uint64_t queue_bytes = 0;
  };
  using ObjectId = std::pair<ObjectKind, Handle>;
  using Objects = std::map<ObjectId, Object>;

  /// Objects of one kind and origin that the program never destroyed.
  struct Leak {
    std::uint64_t count = 0;
    std::uint32_t first_number = 0;
  };

  template <class Shadow>
  static Shadow* find(std::map<Handle, Shadow>& shadows, Handle handle) {
    const auto found = shadows.find(handle);
    return found != shadows.end() ? &found->second : nullptr;
  }

  // objects.cpp
  Object& remember(const Call& call, ObjectKind kind, Handle handle);
  void add_region(const Call& call, const uverbs::RegisterRegion& request);
  void pin(Object& region, const adapter::Translation& translation);
  void unpin(Object& region);
  void lock_queue(Object& queue, std::uint64_t bytes);
  void add_cq(const Call& call, const uverbs::CreateCq& request);
  void add_srq(const Call& call, const uverbs::CreateSrq& request);
  void add_qp(const Call& call, const uverbs::CreateQp& request);
  ShadowCq* feed(Handle handle, std::uint32_t send_depth, ShadowReceives* receives);
  void drop(Requests& requests);
  void remove(Objects::iterator object);
  void remove_qp(ShadowQp& qp);
  void abandon(Objects::iterator object);
  void report_leaks();

  // commands.cpp
  [[nodiscard]] std::uint64_t queue_bytes_of(const Call& call) const;
  Result<> check_locked_memory(const Call& call, const char* verb, std::uint64_t wanted,
                               std::uint64_t replaced);
  Result<> check_obstacles(const Call& call);
  Result<> check_path(const Call& call, const uverbs::ModifyQp& request);
  void check_deregistration(const Call& call, const Object& region);
  void check_cq_size(const Call& call, const ShadowCq& cq, const ShadowQp& qp);

  // posting.cpp
  void locate_buffers(Request& request);
  std::uint32_t end_of_posted(ShadowQp& qp, std::uint32_t index);
  void correct_positions(ShadowQp& qp, std::uint32_t first);
  void admit_send(ShadowQp& qp, const std::optional<engine::Peer>& peer, Request& request);
  void poison(Request& request);
  void withdraw(Requests& requests, std::size_t count);
  void enqueue_receives(ShadowReceives& queue, Requests batch, const Post& post);
  void let_reply_overtake(ShadowQp& qp, std::unique_lock<std::mutex>& lock);
  void let_signal_overtake(ShadowQp& qp, const std::optional<engine::Peer>& peer,
                           std::unique_lock<std::mutex>& lock);
  bool peer_is_short_of_receives(const ShadowQp& qp);

  // requests.cpp
  void check_local_keys(const Request& request);
  void check_remote_key(const engine::Peer& peer, Request& request);
  bool check_lost_memory(const Request& request);
  void check_remote_loss(const engine::Peer& peer, const Request& request);
  void check_local_overlap(const Request& request);
  void check_order(ShadowQp& qp, const Request& request);
  void check_read_depth(ShadowQp& qp, const std::optional<engine::Peer>& peer,
                        const Request& request);
  void check_datagram_address(ShadowQp& qp, const Request& request);
  [[nodiscard]] std::uint32_t arrivals_beside(const ShadowQp& qp) const;
  void check_unchanged(const Request& request);
  void check_before_sending(ShadowQp& qp);
  void check_rnr(ShadowQp& qp);
  void condemn(ShadowQp& qp, const Request& request, const Reason& reason);

  // direct.cpp
  void forget_finished_direct_posts();

  // portability.cpp
  void check_inline(const ShadowQp& qp, const Request& request);
  void check_roce_versions(ShadowQp& qp, const engine::Peer& peer, const Request& request);
  void check_reset(const Call& call, const ShadowQp& qp);

  // polling.cpp
  ShadowQp* sender_of(ShadowCq& cq, const Polled& completion);
  bool retire_send(ShadowCq& cq, const Polled& completion);
  bool retire_receive(ShadowCq& cq, const Polled& completion);
  void check_failure(const Request& request, Status status);
  void settle(Request& request);
  void settle_all_begun();
  void check_overrun(const ShadowCq& cq);
  void end_silent_arming(ShadowCq& cq);

  Session& session_;
  engine::Engine& engine_;
  const Checks checks_;
  heapwatch::Watch& watch_;
  Regions regions_;

  std::mutex mutex_;
  Reporter reporter_;
  Buffers buffers_;
  Pacer pacer_;
  Chance chance_;
  Objects objects_;
  std::map<std::pair<ObjectKind, CallSite>, Leak> leaks_;
  std::uint64_t pinned_bytes_ = 0, queue_bytes_ = 0;
  std::map<Handle, ShadowQp> qps_;
  std::map<std::pair<std::uint8_t, Qpn>, ShadowQp*> qps_by_number_;
  /// Only while they have requests.
  std::map<const adapter::QpRecord*, ShadowQp> direct_qps_;
  std::map<Handle, ShadowCq> cqs_;
  std::map<Handle, ShadowReceives> srqs_;
  /// Those with requests that are not settled.
  std::set<ShadowQp*> sending_;
  std::set<CallSite> deregistrations_;
  std::uint64_t polls_ = 0;
  /// Since the pacer last heard of a poll.
  bool received_ = false;
};

}  // namespace softhca::preload::strict
