// Completion queues and shared receive queues.
#pragma once

#include "adapter/domains.hpp"

namespace softhca::adapter {

/// Where a CQ's events go.
class CompletionChannel {
 public:
  [[nodiscard]] virtual ChannelId id() const = 0;
  /// That many events that were announced will never be delivered.
  virtual void withdraw(std::uint32_t events) = 0;

 protected:
  ~CompletionChannel() = default;
};

struct CqOptions {
  CqLayout layout;
  std::shared_ptr<CompletionChannel> channel;
  bool timestamps = false;
  bool ignore_overrun = false;
  std::uint64_t user_handle = 0;
};

class CompletionQueue : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::completion_queue;
  explicit CompletionQueue(Context& context) : Object(context, object_kind) {}
  ~CompletionQueue() override;

  Result<> create(const CqOptions& options);
  /// It keeps its record unless `layout` has one. After Busy, repeat the call.
  Result<> resize(CqLayout layout);

  [[nodiscard]] Cqn number() const { return Cqn{number_.value()}; }
  [[nodiscard]] CqRecord& record() const { return adapter().state().cq(number()); }

 private:
  Result<> retire() override;
  [[nodiscard]] std::optional<std::uint32_t> number_for_handle() const override {
    return number_.value();
  }
  [[nodiscard]] std::uint32_t completion_events_delivered() const override { return delivered_; }

  Number number_;
  std::shared_ptr<CompletionChannel> channel_;
  std::uint32_t delivered_ = 0;
};

struct SrqOptions {
  ProtectionDomain* domain = nullptr;
  SrqLayout layout;
  /// Both, for an XRC SRQ.
  XrcDomain* xrc_domain = nullptr;
  CompletionQueue* cq = nullptr;
  std::uint64_t user_handle = 0;
};

class SharedReceiveQueue : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::shared_receive_queue;
  explicit SharedReceiveQueue(Context& context) : Object(context, object_kind) {}
  ~SharedReceiveQueue() override;

  Result<> create(const SrqOptions& options);
  /// Asks for one event when fewer than `limit` receives are left.
  Result<> set_limit(std::uint32_t limit);
  /// Keeps the receives that are posted. After Busy, repeat the call.
  Result<> resize(const SrqLayout& layout, std::optional<std::uint32_t> limit);

  [[nodiscard]] Srqn number() const { return Srqn{number_.value()}; }
  [[nodiscard]] SrqRecord& record() const { return adapter().state().srq(number()); }
  [[nodiscard]] const SrqLayout& layout() const { return layout_; }
  [[nodiscard]] bool xrc() const { return xrc_domain_.get() != nullptr; }

 private:
  Result<> retire() override;
  [[nodiscard]] std::optional<std::uint32_t> number_for_handle() const override {
    return number_.value();
  }

  Use<ProtectionDomain> domain_;
  Use<XrcDomain> xrc_domain_;
  Use<CompletionQueue> cq_;
  Number number_;
  SrqLayout layout_;
  std::optional<memory::Grace> grace_;
};

/// A command's ring, with what is known of its pages, and with its record if that is a doorbell
/// whose place depends on the object's number.
Ring placed(const Context& context, Ring ring, RingKind kind, std::uint32_t number);
/// The ring as the fabric's owner reaches it, with its record set to zero.
Result<RingView> open_ring(const Context& context, const Ring& ring);

}  // namespace softhca::adapter
