#include "adapter/context.hpp"

#include <algorithm>

namespace softhca::adapter {
namespace {

/// Users before what they use.
constexpr std::array closing_order{ObjectKind::flow,
                                   ObjectKind::queue_pair,
                                   ObjectKind::indirection_table,
                                   ObjectKind::work_queue,
                                   ObjectKind::shared_receive_queue,
                                   ObjectKind::window,
                                   ObjectKind::indirect_key,
                                   ObjectKind::region,
                                   ObjectKind::device_memory,
                                   ObjectKind::completion_queue,
                                   ObjectKind::address_handle,
                                   ObjectKind::xrc_domain,
                                   ObjectKind::protection_domain,
                                   ObjectKind::firmware_object,
                                   ObjectKind::user_memory};

/// Beyond this, a consumer that never reads its events loses the newest.
constexpr std::size_t max_queued_events = 1U << 18;

}  // namespace

Result<> Object::check_alive() const {
  if (outlived_adapter_) return refuse(reasons::DeviceFailed{});
  return adapter().check_alive();
}

Context::Context(Adapter& adapter, ProcessId owner, Privilege privilege)
    : adapter_(adapter), owner_(owner), privilege_(privilege) {
  adapter_.contexts.insert(this);
}

Context::~Context() {
  for (auto& [id, queue] : event_queues_) queue.reader = {};
  close();
  for (const ObjectKind kind : closing_order) objects_[raw(kind)].clear();
  for (Context* other : sharers_) other->sharers_.erase(this);
  adapter_.contexts.erase(this);
}

Object* Context::adopt(std::unique_ptr<Object> object) {
  auto& objects = objects_[raw(object->kind())];
  std::uint32_t& last = adapter_.site().fabric.state().last_handle;
  const std::optional<std::uint32_t> number = object->number_for_handle();
  Handle handle{};
  do {
    // The top values mean "none" to rdma-core.
    last = last % INT32_MAX + 1;
    handle = Handle{number ? (last << handle_number_bits | *number) & INT32_MAX : last};
  } while (objects.contains(handle));
  object->handle_ = handle;
  object->event_queue_ = event_queue;
  return objects.emplace(handle, std::move(object)).first->second.get();
}

Result<Object*> Context::find(Handle handle, ObjectKind kind) const {
  const auto& objects = objects_[raw(kind)];
  const auto found = objects.find(handle);
  if (found != objects.end()) return found->second.get();
  Object* shared = imported_.contains({kind, handle}) ? find_shared({kind, handle}) : nullptr;
  if (shared == nullptr) return refuse(reasons::UnknownHandle{kind, raw(handle)});
  return shared;
}

void Context::share_file_with(Context& other) {
  sharers_.insert(&other);
  other.sharers_.insert(this);
}

Object* Context::find_shared(ObjectName name) const {
  for (const Context* other : sharers_) {
    const auto& objects = other->objects_[raw(name.first)];
    if (const auto found = objects.find(name.second); found != objects.end()) {
      return found->second.get();
    }
  }
  return nullptr;
}

std::vector<Object*> Context::imported(ObjectKind kind) const {
  std::vector<Object*> all;
  for (const ObjectName& name : imported_) {
    if (Object* object = name.first == kind ? find_shared(name) : nullptr) all.push_back(object);
  }
  return all;
}

/// A region cannot be left to anybody, since its memory is this process's.
bool Context::leave_to_importer(Object& object) {
  if (reclaimed_ || object.kind() == ObjectKind::region) return false;
  for (Context* other : sharers_) {
    if (other->imported_.erase({object.kind(), object.handle()}) == 0) continue;
    object.context_ = other;
    const auto kind = raw(object.kind());
    other->objects_[kind].insert(objects_[kind].extract(object.handle()));
    return true;
  }
  return false;
}

Result<EventsDelivered> Context::destroy(Object& object) {
  if (object.users_ != 0) return refuse(reasons::InUse{object.kind(), object.users_});
  SOFTHCA_TRY(object.retire());
  const EventsDelivered delivered{object.events_delivered_, object.completion_events_delivered()};
  if (adapter_.on_destroy) adapter_.on_destroy(object, delivered);
  if (!object.queued_events_.empty() && event_queues_.contains(object.event_queue_)) {
    auto& [reader, events] = event_queues_[object.event_queue_];
    for (const std::uint64_t event : object.queued_events_) events.erase(event);
    if (reader.on_removed) reader.on_removed();
  }
  const Handle handle = object.handle();
  if (reclaimed_) reclaimed_objects_[{object.kind(), handle}] = delivered;
  objects_[raw(object.kind())].erase(handle);
  return delivered;
}

bool Context::close() {
  closing_ = true;
  for (const ObjectKind kind : closing_order) {
    auto& objects = objects_[raw(kind)];
    for (auto at = objects.begin(); at != objects.end();) {
      Object& object = *(at++)->second;
      // One that is busy stays in the table, and the others go on.
      if (!leave_to_importer(object)) static_cast<void>(destroy(object));
    }
    if (!objects.empty()) return false;
  }
  imported_.clear();
  return true;
}

bool Context::empty() const {
  return std::ranges::all_of(objects_, [](const auto& objects) { return objects.empty(); });
}

void Context::disassociate() {
  for (const auto& objects : objects_) {
    for (const auto& [handle, object] : objects) {
      if (!std::exchange(object->outlived_adapter_, true)) object->withdraw_from_tables();
    }
  }
  disassociated_ = !privileged();
  for (const auto& [id, queue] : event_queues_) {
    if (queue.reader.on_removed) queue.reader.on_removed();
  }
}

bool Context::reclaim() {
  reclaimed_ = true;
  return close();
}

std::optional<EventsDelivered> Context::take_reclaimed(Handle handle, ObjectKind kind) {
  const auto entry = reclaimed_objects_.extract({kind, handle});
  return entry ? std::optional(entry.mapped()) : std::nullopt;
}

void Context::post(const Event& event) {
  for (auto& [id, queue] : event_queues_) {
    if (disassociated_ || queue.events.size() >= max_queued_events ||
        (event.object != nullptr && event.object->event_queue_ != id)) {
      continue;
    }
    queue.events.emplace(++events_posted_, event);
    if (event.object != nullptr) event.object->queued_events_.push_back(events_posted_);
    if (queue.reader.on_added) queue.reader.on_added();
  }
}

std::optional<Event> Context::take_event(EventQueueId queue) {
  auto& [reader, events] = event_queues_.at(queue);
  std::optional<Event> event;
  if (!events.empty()) {
    event = events.extract(events.begin()).mapped();
    if (Object* object = event->object) {
      object->queued_events_.erase(object->queued_events_.begin());
      ++object->events_delivered_;
    }
  }
  if (reader.on_removed) reader.on_removed();
  return event;
}

std::size_t Context::events_queued(EventQueueId queue) const {
  return event_queues_.at(queue).events.size();
}

EventQueueId Context::add_event_queue(EventReader reader) {
  const EventQueueId id{++event_queues_added_};
  event_queues_[id].reader = std::move(reader);
  return id;
}

void Context::remove_event_queue(EventQueueId queue) {
  reader_of(queue) = {};
  if (queue != EventQueueId::first) event_queues_.erase(queue);
}

}  // namespace softhca::adapter
