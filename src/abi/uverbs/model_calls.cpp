#include "abi/uverbs/model_calls.hpp"

#include <list>
#include <set>

namespace softhca::uverbs {
namespace {

/// Beyond this, a program that never reads its events loses the newest.
constexpr std::size_t max_model_events = 1U << 16;

class ModelEvents final : public adapter::EventSink {
 public:
  ModelEvents(control::Readiness readiness, std::uint32_t event_size, bool merges)
      : readiness_(std::move(readiness)), event_size_(event_size), merges_(merges) {}

  void post(const void* source, Bytes event) override {
    if (events_.size() == max_model_events || (merges_ && !unread_.insert(source).second)) return;
    if (merges_) event.resize(event_size_);
    events_.emplace_back(source, std::move(event));
    readiness_.added();
  }

  void withdraw(const void* source) override {
    unread_.erase(source);
    if (events_.remove_if([&](const auto& event) { return event.first == source; }) != 0) {
      readiness_.removed(events_.size());
    }
  }

  Result<Bytes> take() {
    if (events_.empty()) return refuse(reasons::SystemError{EAGAIN});
    auto [source, event] = std::move(events_.front());
    events_.pop_front();
    unread_.erase(source);
    readiness_.removed(events_.size());
    return std::move(event);
  }

 private:
  control::Readiness readiness_;
  std::uint32_t event_size_;
  bool merges_;
  std::list<std::pair<const void*, Bytes>> events_;
  std::set<const void*> unread_;
};

struct ModelEventFile final : control::DeviceFile {
  Result<> read(control::Message& reply) override {
    return events->take().map([&](Bytes event) { reply.body = std::move(event); });
  }

  std::shared_ptr<ModelEvents> events;
};

/// It has no descriptor, so an executor tells the daemon of each event.
class ModelChannel final : public adapter::CompletionChannel {
 public:
  ModelChannel(engine::Core& core, std::function<void()> on_event)
      : core_(core), id_(core.open_channel(std::move(on_event))) {}
  ModelChannel(const ModelChannel&) = delete;
  ModelChannel& operator=(const ModelChannel&) = delete;
  ~ModelChannel() { core_.close_channel(id_); }

  [[nodiscard]] adapter::ChannelId id() const override { return id_; }
  void withdraw(std::uint32_t /*events*/) override {}

 private:
  engine::Core& core_;
  adapter::ChannelId id_;
};

class ModelCall final : public adapter::MethodCall {
 public:
  ModelCall(const Call& call, const adapter::Arguments& given)
      : MethodCall(*call.context, given), call_(call) {}

  Result<> open_event_file(std::uint32_t event_size, bool merges) override {
    SOFTHCA_LET(readiness, control::Readiness::create());
    call_.reply.descriptors.push_back(readiness.take_reader());
    auto file = std::make_unique<ModelEventFile>();
    file->events = std::make_shared<ModelEvents>(std::move(readiness), event_size, merges);
    call_.reply.header.other_file = call_.files.add(std::move(file));
    prefix.number = event_size;
    return {};
  }

  Result<std::weak_ptr<adapter::EventSink>> event_file() override {
    const auto* file = dynamic_cast<ModelEventFile*>(call_.files.find(call_.prefix.event_file));
    if (file == nullptr) return refuse(reasons::SystemError{EBADF});
    return std::weak_ptr<adapter::EventSink>(file->events);
  }

  UniqueFd take_descriptor() override {
    auto& descriptors = call_.request.descriptors;
    return descriptors.empty() ? UniqueFd() : std::move(descriptors.front());
  }

  std::shared_ptr<adapter::CompletionChannel> open_channel(
      std::function<void()> on_event) override {
    return std::make_shared<ModelChannel>(call_.core, std::move(on_event));
  }

  ResponsePrefix prefix;

 private:
  const Call& call_;
};

}  // namespace

Result<Response> call_model(const Call& call, const CallModel& request) {
  ModelCall model_call(call, request.arguments);
  SOFTHCA_LET(response, request.method->execute(model_call));
  if (response.made != nullptr) call.reply.header.holder = raw(response.made->handle());
  return Response{std::move(response.fields), std::move(response.provider), model_call.prefix};
}

}  // namespace softhca::uverbs
