// Event queues, and the exact counts that librdmacm waits for before it frees an id.
#include "abi/ucma/device.hpp"

#include "abi/ucma/marshal.hpp"
#include "base/result.hpp"

namespace softhca::ucma {
namespace {

using cm::Id;
using cm::IdEvent;
using cm::IdHandle;
using cm::JoinHandle;

rdma_ucm_event_resp addressed(rdma_ucm_event_resp response, std::uint64_t uid, auto handle) {
  response.uid = uid;
  response.id = raw(handle);
  return response;
}

}  // namespace

Device::Device(mad::Network& network, cm::HostTables& host, std::uint64_t seed)
    : network_(network), cm_(network, host, *this, seed) {}

Result<Context*> Device::create(Channel& channel, std::uint64_t uid, cm::PortSpace space,
                                QpType type) {
  SOFTHCA_LET(id, cm_.create(space, type, channel.devices));
  Context& context = adopt(channel, *id);
  context.uid = uid;
  return &context;
}

std::optional<ProcessId> Device::owner_of(cm::IdHandle id) const {
  const auto found = contexts_.find(id);
  if (found == contexts_.end()) return std::nullopt;
  return found->second.channel->owner;
}

Context& Device::adopt(Channel& channel, Id& id) {
  Context& context = contexts_[id.handle] = {.id = &id, .channel = &channel};
  channel.contexts_.insert(&context);
  return context;
}

Result<Context*> Device::find(const Channel& channel, std::uint32_t handle) {
  const auto found = contexts_.find(IdHandle{handle});
  if (found == contexts_.end()) return refuse(reasons::UnknownHandle{ObjectKind::cm_id, handle});
  if (found->second.channel != &channel) {
    return refuse(reasons::NoSuchObject{ObjectKind::cm_id, handle});
  }
  return &found->second;
}

std::uint32_t Device::destroy(Context& context) {
  Id& id = *context.id;
  const std::uint32_t reported = context.events_reported;
  for (const QueuedEvent& unread : withdraw(context)) {
    if (unread.request != nullptr) cm_.destroy(*unread.request);
  }
  for (const JoinHandle join : id.joins) memberships_.erase(join);
  context.channel->contexts_.erase(&context);
  contexts_.erase(id.handle);
  cm_.destroy(id);
  return reported;
}

void Device::migrate(Context& context, Channel& to) {
  const auto unread = withdraw(context);
  context.channel->contexts_.erase(&context);
  context.channel = &to;
  to.contexts_.insert(&context);
  for (const QueuedEvent& event : unread) queue(event);
}

void Device::close(Channel& channel) {
  while (!channel.contexts_.empty()) destroy(**channel.contexts_.begin());
}

Result<JoinHandle> Device::join(Context& context, std::uint64_t uid, const cm::Endpoint& group,
                                cm::Membership kind) {
  SOFTHCA_LET(joined, cm_.join(*context.id, group, kind));
  memberships_[joined.handle] = {.context = &context, .uid = uid};
  if (joined.event) announce(joined.handle, *joined.event);
  return joined.handle;
}

void Device::announce(JoinHandle join, const IdEvent& event) {
  const Membership& membership = memberships_.at(join);
  queue({.context = membership.context,
         .join = join,
         .response = addressed(event_response(event, QpType::ud), membership.uid, join)});
}

Result<std::uint32_t> Device::leave(const Channel& channel, JoinHandle join) {
  const auto found = memberships_.find(join);
  if (found == memberships_.end()) {
    return refuse(reasons::UnknownHandle{ObjectKind::multicast_member, raw(join)});
  }
  const auto [context, uid, reported] = found->second;
  if (context->channel != &channel) {
    return refuse(reasons::NoSuchObject{ObjectKind::multicast_member, raw(join)});
  }
  withdraw(*context, join);
  memberships_.erase(found);
  cm_.leave(*context->id, join);
  return reported;
}

void Device::queue(const QueuedEvent& event) {
  Channel& channel = *event.context->channel;
  event.context->queued.push_back(channel.events_.insert(channel.events_.end(), event));
  channel.event_queued();
}

Result<rdma_ucm_event_resp> Device::take_event(Channel& channel) {
  if (channel.events_.empty()) return refuse(reasons::NoEvent{});
  const QueuedEvent event = channel.events_.front();
  channel.events_.pop_front();
  event.context->queued.pop_front();
  channel.events_removed();
  ++event.context->events_reported;
  if (event.join) ++memberships_.at(*event.join).events_reported;
  if (event.request != nullptr) {
    adopt(channel, *event.request);
    cm_.request_taken(*event.context->id);
  }
  return event.response;
}

std::list<QueuedEvent> Device::withdraw(Context& context, std::optional<JoinHandle> only) {
  std::list<QueuedEvent> withdrawn;
  context.queued.remove_if([&](std::list<QueuedEvent>::iterator event) {
    if (only && event->join != only) return false;
    withdrawn.splice(withdrawn.end(), context.channel->events_, event);
    return true;
  });
  if (!withdrawn.empty()) context.channel->events_removed();
  return withdrawn;
}

void Device::on_event(Id& id, const IdEvent& event) {
  if (event.join) return announce(*event.join, event);
  const auto found = contexts_.find(id.handle);
  if (found == contexts_.end() || found->second.uid == 0) return;
  if (event.status != 0) found->second.failure = event.why;
  queue({.context = &found->second,
         .response = addressed(event_response(event, id.type), found->second.uid, id.handle)});
}

void Device::on_request(Id& listener, Id& request, const IdEvent& event) {
  Context& context = contexts_.at(listener.handle);
  queue({.context = &context,
         .request = &request,
         .response = addressed(event_response(event, listener.type), context.uid, request.handle)});
}

}  // namespace softhca::ucma
