// The state behind /dev/infiniband/rdma_cm: which open file has which ids, and their events.
#pragma once

#include <functional>
#include <list>
#include <unordered_set>

#include "abi/ucma/abi.hpp"
#include "base/process_table.hpp"
#include "cm/rdma_cm/rdma_cm.hpp"

namespace softhca::ucma {

struct Context;

struct QueuedEvent {
  /// The id that the event counts against.
  Context* context = nullptr;
  /// A connect request's new id, which joins the channel when the event is read.
  cm::Id* request = nullptr;
  std::optional<cm::JoinHandle> join;
  rdma_ucm_event_resp response{};
};

/// An open file.
class Channel {
 public:
  virtual ~Channel() = default;
  [[nodiscard]] std::size_t events_queued() const { return events_.size(); }

  /// Those that its program sees.
  DeviceSet devices;
  ProcessId owner{};

 private:
  friend class Device;

  virtual void event_queued() = 0;
  virtual void events_removed() = 0;

  std::list<QueuedEvent> events_;
  std::unordered_set<Context*> contexts_;
};

/// An id, as its program has it.
struct Context {
  cm::Id* id = nullptr;
  Channel* channel = nullptr;
  /// The program's name for it. A request has none, and gets no events, until it is accepted.
  std::uint64_t uid = 0;
  std::uint32_t events_reported = 0;
  /// Its own entries in the channel's queue, oldest first.
  std::list<std::list<QueuedEvent>::iterator> queued;
  /// Of its last error event, where more is known than the status says.
  Reason failure;
};

class Device : private cm::IdObserver {
 public:
  Device(mad::Network& network, cm::HostTables& host, std::uint64_t seed);

  [[nodiscard]] cm::RdmaCm& cm() { return cm_; }
  [[nodiscard]] const mad::Network& network() const { return network_; }
  [[nodiscard]] const cm::HostTables& host() const { return cm_.host(); }

  Result<Context*> create(Channel& channel, std::uint64_t uid, cm::PortSpace space, QpType type);
  Result<Context*> find(const Channel& channel, std::uint32_t handle);
  /// None for a request that its listener has not taken yet.
  [[nodiscard]] std::optional<ProcessId> owner_of(cm::IdHandle id) const;
  /// Returns how many of its events were read.
  std::uint32_t destroy(Context& context);
  /// Takes the id and its unread events along.
  void migrate(Context& context, Channel& to);
  /// Destroys the channel's ids.
  void close(Channel& channel);

  Result<cm::JoinHandle> join(Context& context, std::uint64_t uid, const cm::Endpoint& group,
                              cm::Membership kind);
  /// Returns how many of the membership's events were read.
  Result<std::uint32_t> leave(const Channel& channel, cm::JoinHandle join);

  void queue(const QueuedEvent& event);
  Result<rdma_ucm_event_resp> take_event(Channel& channel);

  [[nodiscard]] const std::unordered_map<cm::IdHandle, Context>& contexts() const {
    return contexts_;
  }
  // For whoever explains failures: a program is about to make that call. Either may be empty.
  std::function<void(const Context&)> on_destroy;
  std::function<void(const cm::Id&)> on_disconnect;

 private:
  struct Membership {
    Context* context = nullptr;
    std::uint64_t uid = 0;
    std::uint32_t events_reported = 0;
  };

  void on_event(cm::Id& id, const cm::IdEvent& event) override;
  void on_request(cm::Id& listener, cm::Id& request, const cm::IdEvent& event) override;

  void announce(cm::JoinHandle join, const cm::IdEvent& event);
  Context& adopt(Channel& channel, cm::Id& id);
  /// Takes the context's unread events out of its channel: all, or those of one membership.
  static std::list<QueuedEvent> withdraw(Context& context, std::optional<cm::JoinHandle> only = {});

  mad::Network& network_;
  cm::RdmaCm cm_;
  std::unordered_map<cm::IdHandle, Context> contexts_;
  std::unordered_map<cm::JoinHandle, Membership> memberships_;
};

}  // namespace softhca::ucma
