#include "abi/uverbs/event_files.hpp"

#include <rdma/ib_user_verbs.h>

namespace softhca::uverbs {

AsyncEventFile::AsyncEventFile(const std::shared_ptr<adapter::Context>& context,
                               control::Readiness readiness)
    : context_(context), readiness_(std::move(readiness)) {
  adapter::Context& source = *context;
  if (source.reader_of(queue_).on_added) queue_ = source.add_event_queue({});
  adapter::EventReader& reader = source.reader_of(queue_);
  reader.on_added = [this] { readiness_.added(); };
  reader.on_removed = [this, &source] {
    readiness_.removed(source.events_queued(queue_));
    if (source.disassociated()) readiness_.keep_a_token();
  };
  reader.on_removed();
}

AsyncEventFile::~AsyncEventFile() {
  if (const auto context = context_.lock()) context->remove_event_queue(queue_);
}

Result<> AsyncEventFile::read(control::Message& reply) {
  const auto context = context_.lock();
  if (!context) return refuse(reasons::DeviceFailed{});
  const std::optional<adapter::Event> event = context->take_event(queue_);
  if (!event) return refuse(reasons::SystemError{context->disassociated() ? EIO : EAGAIN});
  reply.body = to_bytes(ib_uverbs_async_event_desc{
      .element = event->object != nullptr ? event->object->user_handle : event->port,
      .event_type = raw(event->type)});
  return {};
}

Channel::Channel(engine::Core& core, ChannelWriters& writers, control::Readiness readiness)
    : core_(core),
      writers_(writers),
      readiness_(std::move(readiness)),
      id_(core.open_channel([this] { readiness_.added(); })) {
  writers_.emplace(id_, readiness_.writer());
}

Channel::~Channel() {
  writers_.erase(id_);
  core_.close_channel(id_);
}

Result<> ChannelFile::read(control::Message& /*reply*/) {
  if (adapter != nullptr) return refuse(reasons::SystemError{EAGAIN});
  channel->stay_readable();
  return refuse(reasons::DeviceFailed{});
}

void ChannelFile::adapter_removed(std::uint32_t index) {
  if (adapter == nullptr || adapter->state().index != index) return;
  adapter = nullptr;
  channel->hang_up();
}

}  // namespace softhca::uverbs
