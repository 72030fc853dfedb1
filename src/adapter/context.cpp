#include "adapter/context.hpp"

#include <algorithm>

namespace softhca::adapter {
namespace {

/// Users before what they use.
constexpr std::array closing_order{
    ObjectKind::flow,       ObjectKind::queue_pair,           ObjectKind::indirection_table,
    ObjectKind::work_queue, ObjectKind::shared_receive_queue, ObjectKind::window,
    ObjectKind::region,     ObjectKind::completion_queue,     ObjectKind::address_handle,
    ObjectKind::xrc_domain, ObjectKind::protection_domain};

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
  on_events_removed = nullptr;
  close();
  for (const ObjectKind kind : closing_order) objects_[raw(kind)].clear();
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
  return objects.emplace(handle, std::move(object)).first->second.get();
}

Result<Object*> Context::find(Handle handle, ObjectKind kind) const {
  const auto& objects = objects_[raw(kind)];
  const auto found = objects.find(handle);
  if (found == objects.end()) return refuse(reasons::UnknownHandle{kind, raw(handle)});
  return found->second.get();
}

Result<EventsDelivered> Context::destroy(Object& object) {
  if (object.users_ != 0) return refuse(reasons::InUse{object.kind(), object.users_});
  SOFTHCA_TRY(object.retire());
  const EventsDelivered delivered{object.events_delivered_, object.completion_events_delivered()};
  if (adapter_.on_destroy) adapter_.on_destroy(object, delivered);
  for (const std::uint64_t event : object.queued_events_) events_.erase(event);
  if (!object.queued_events_.empty() && on_events_removed) on_events_removed();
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
      // One that is busy stays in the table, and the others go on.
      static_cast<void>(destroy(*(at++)->second));
    }
    if (!objects.empty()) return false;
  }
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
  if (on_events_removed) on_events_removed();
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
  if (disassociated_ || events_.size() >= max_queued_events) return;
  events_.emplace(++events_posted_, event);
  if (event.object != nullptr) event.object->queued_events_.push_back(events_posted_);
  if (on_event_added) on_event_added();
}

std::optional<Event> Context::take_event() {
  std::optional<Event> event;
  if (!events_.empty()) {
    event = events_.extract(events_.begin()).mapped();
    if (Object* object = event->object) {
      object->queued_events_.erase(object->queued_events_.begin());
      ++object->events_delivered_;
    }
  }
  if (on_events_removed) on_events_removed();
  return event;
}

}  // namespace softhca::adapter
