// The descriptors that a context hands out: its asynchronous events and its completion channels.
#pragma once

#include <map>

#include "abi/control/device_file.hpp"
#include "abi/control/readiness.hpp"
#include "adapter/queues.hpp"
#include "engine/core.hpp"

namespace softhca::uverbs {

class AsyncEventFile final : public control::DeviceFile {
 public:
  AsyncEventFile(const std::shared_ptr<adapter::Context>& context, control::Readiness readiness);
  ~AsyncEventFile() override;

  Result<> read(control::Message& reply) override;
  /// Another context's objects have their first queue.
  [[nodiscard]] adapter::EventQueueId queue_for(const adapter::Context& context) const {
    return context_.lock().get() == &context ? queue_ : adapter::EventQueueId::first;
  }

 private:
  std::weak_ptr<adapter::Context> context_;
  adapter::EventQueueId queue_{};
  control::Readiness readiness_;
};

/// The writing end of each channel that exists.
using ChannelWriters = std::map<adapter::ChannelId, int>;

/// Its events lie in its CQs' records, where the program takes them without the daemon.
class Channel final : public adapter::CompletionChannel {
 public:
  Channel(engine::Core& core, ChannelWriters& writers, control::Readiness readiness);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  [[nodiscard]] adapter::ChannelId id() const override { return id_; }
  void withdraw(std::uint32_t events) override {
    readiness_.take_tokens(events);
    if (hung_up_) stay_readable();
  }
  /// From now on it has a token more than it has events.
  void hang_up() {
    hung_up_ = true;
    readiness_.added();
  }
  /// Leaves a token, unless one is there.
  void stay_readable() { readiness_.keep_a_token(); }

 private:
  engine::Core& core_;
  ChannelWriters& writers_;
  control::Readiness readiness_;
  adapter::ChannelId id_;
  bool hung_up_ = false;
};

struct ChannelFile final : control::DeviceFile {
  /// For a program that has found a token and no event: EAGAIN, or EIO if none will ever come.
  Result<> read(control::Message& reply) override;
  void adapter_removed(std::uint32_t index) override;

  std::shared_ptr<Channel> channel;
  /// Null once it has been removed.
  const adapter::Adapter* adapter = nullptr;
};

}  // namespace softhca::uverbs
