// The events of DEVX objects. They go to those who have subscribed, and never to `async_fd`.
#pragma once

#include <map>

#include "adapter/methods.hpp"

namespace softhca::model::mlx5::devx {

struct Subscription {
  /// The firmware's number for it.
  std::uint16_t event;
  std::uint64_t cookie;
  /// It lasts as long as this is open.
  std::weak_ptr<adapter::EventSink> channel;
  /// Counts the events in the channel's place, if it is set.
  UniqueFd counter;
};

/// A context's.
class Events final : public adapter::ModelState {
 public:
  static Events& of(adapter::Context& context);
  explicit Events(adapter::Context& context);

  /// For the objects whose events these are.
  [[nodiscard]] adapter::EventQueueId queue() const { return queue_; }

  /// All or none. Without an object, to the events of the port.
  Result<> subscribe(const adapter::Object* object, std::vector<Subscription> subscriptions);
  void forget(ObjectKind kind, adapter::Handle handle);
  void announce_completions(const adapter::CompletionQueue& cq);

 private:
  using Source = std::pair<ObjectKind, adapter::Handle>;

  static Source source_of(const adapter::Object* object);
  void announce(const adapter::Event& event);
  void deliver(const adapter::Object* object, std::uint8_t event, ByteView entry);

  adapter::EventQueueId queue_;
  std::multimap<Source, Subscription> subscriptions_;
};

}  // namespace softhca::model::mlx5::devx
