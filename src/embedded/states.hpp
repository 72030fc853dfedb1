// What the driver keeps for each kind of object.
#pragma once

#include "adapter/queue_pair.hpp"
#include "adapter/regions.hpp"
#include "embedded/runtime.hpp"

namespace softhca::embedded {

template <class Kind>
struct StateOf : Resource {
  static constexpr ObjectKind kind = Kind::object_kind;
  using Resource::Resource;

  [[nodiscard]] Kind& get() const { return static_cast<Kind&>(*object); }
};

/// The adapter's object, or null.
template <class Kind>
Kind* object_of(const StateOf<Kind>* state) {
  return state != nullptr ? &state->get() : nullptr;
}

struct DomainState : StateOf<adapter::ProtectionDomain> {
  using StateOf::StateOf;
  Result<> release() override;

  /// On a closed network: the number of an address handle, which lasts as long as the domain.
  Result<Lid> handle_for(const Address& address);

  std::map<Gid, adapter::AddressHandle*> handles;
};

struct XrcDomainState : StateOf<adapter::XrcDomain> {
  using StateOf::StateOf;
};

struct FlowState : StateOf<adapter::Flow> {
  using StateOf::StateOf;
};

struct RegionState : StateOf<adapter::Region> {
  using StateOf::StateOf;

  /// Null if the memory is the caller's.
  adapter::Pages pages;
  std::span<std::byte> bytes;
};

struct WindowState : StateOf<adapter::Window> {
  using StateOf::StateOf;

  WindowType type{};
  std::uint8_t binds = 0;
};

/// It has no object in the adapter, only numbers.
struct RangeState : Resource {
  static constexpr ObjectKind kind = ObjectKind::queue_pair;
  using Resource::Resource;
  ~RangeState() override { device.adapter.qp_numbers.release(first, count); }

  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

struct CqState : StateOf<adapter::CompletionQueue>, adapter::CompletionChannel {
  explicit CqState(Device& on);
  ~CqState() override;

  [[nodiscard]] adapter::ChannelId id() const override { return channel; }
  void withdraw(std::uint32_t /*events*/) override {}

  std::optional<Completion> poll();
  void arm(Notify notify);
  /// Runs `action` on this CQ from a step, if the CQ still lives then.
  void schedule(Instant when, std::function<void(CqState&)> action);
  void deliver_notifications();

  std::unique_ptr<adapter::DriverCq> queue;
  adapter::ChannelId channel;
  std::uint32_t notifications = 0;
  std::function<void()> callback;
};

struct SrqState : StateOf<adapter::SharedReceiveQueue> {
  using StateOf::StateOf;

  std::unique_ptr<adapter::DriverSrq> queue;
};

struct PairState : StateOf<adapter::QueuePair> {
  using StateOf::StateOf;
  Result<> release() override;

  [[nodiscard]] adapter::QpCore& core() const { return get().core(); }
  [[nodiscard]] adapter::QpRecord& record() const { return core().record(); }
  /// A message that is cut off half way has taken an SRQ entry that no completion will name.
  void give_back(adapter::Hold hold) const;

  /// Both are null for an XRC target.
  DomainState* domain = nullptr;
  std::unique_ptr<adapter::DriverQp> queues;
  /// Of a special QP's next datagram.
  Psn psn;
};

Diagnosis diagnosis_of(const adapter::QpRecord& qp);

/// Posts until one is refused.
template <class Request, class Post>
ChainResult post_each(std::span<const Request> requests, Post post) {
  for (std::size_t index = 0; index < requests.size(); ++index) {
    if (const Result<> posted = post(requests[index]); !posted) {
      return tl::unexpected(BadRequest{index, posted.error()});
    }
  }
  return {};
}

inline Result<> reason_of(const ChainResult& result) {
  return result ? Result<>{} : refuse(result.error().reason);
}

}  // namespace softhca::embedded
