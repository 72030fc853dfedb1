// One consumer's use of an adapter: the objects that it owns, and its asynchronous events.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "adapter/adapter.hpp"

namespace softhca::adapter {

/// Never 0, and slow to be reused in the whole fabric.
enum class Handle : std::uint32_t {};

/// A queue's handle ends in its number, which a program's doorbell has no other way to name.
inline constexpr unsigned handle_number_bits = 17;
constexpr std::uint32_t number_in(Handle handle) {
  return raw(handle) % (1U << handle_number_bits);
}

class Context;
struct WqRange;

/// An imported context reads its events apart from the first one, and so may a model.
enum class EventQueueId : std::uint32_t { first };

class Object {
 public:
  Object(Context& context, ObjectKind kind) : context_(&context), kind_(kind) {}
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  [[nodiscard]] Context& context() const { return *context_; }
  [[nodiscard]] Adapter& adapter() const;
  [[nodiscard]] ObjectKind kind() const { return kind_; }
  [[nodiscard]] Handle handle() const { return handle_; }
  /// How many other objects depend on it.
  [[nodiscard]] std::uint32_t users() const { return users_; }
  /// Refuses once its adapter has failed, or has been removed since it was made.
  [[nodiscard]] Result<> check_alive() const;
  [[nodiscard]] bool has_outlived_adapter() const { return outlived_adapter_; }
  void post(EventType type);
  [[nodiscard]] std::size_t events_unread() const { return queued_events_.size(); }

  /// What the consumer knows it by in events.
  std::uint64_t user_handle = 0;

 private:
  friend class Context;
  template <class Used>
  friend class Use;

  /// Makes it safe to destroy. Busy: an executor still uses it, so call again.
  virtual Result<> retire() { return {}; }
  /// Its adapter is being removed: it leaves the tables that a successor will use.
  virtual void withdraw_from_tables() {}
  [[nodiscard]] virtual std::optional<std::uint32_t> number_for_handle() const { return {}; }
  [[nodiscard]] virtual std::uint32_t completion_events_delivered() const { return 0; }

  Context* context_;
  ObjectKind kind_;
  Handle handle_{};
  bool outlived_adapter_ = false;
  std::uint32_t users_ = 0;
  std::uint32_t events_delivered_ = 0;
  EventQueueId event_queue_{};
  std::vector<std::uint64_t> queued_events_;
};

/// A reference that keeps its object from being destroyed. It may be null.
template <class Used>
class Use {
 public:
  explicit Use(Used* used = nullptr) : used_(used) {
    if (used_ != nullptr) ++used_->users_;
  }
  Use(Use&& other) noexcept : used_(std::exchange(other.used_, nullptr)) {}
  Use& operator=(Use other) noexcept {
    std::swap(used_, other.used_);
    return *this;
  }
  ~Use() {
    if (used_ != nullptr) --used_->users_;
  }

  [[nodiscard]] Used* get() const { return used_; }
  Used* operator->() const { return used_; }

 private:
  Used* used_;
};

struct Event {
  EventType type{};
  /// Null for an event of a port or of the adapter.
  Object* object = nullptr;
  PortNumber port = 0;
};

/// The events that were delivered for an object, which its consumer must have acknowledged.
struct EventsDelivered {
  std::uint32_t asynchronous = 0;
  std::uint32_t completion = 0;
};

/// Either may be empty.
struct EventReader {
  std::function<void()> on_added;
  std::function<void()> on_removed;
};

/// What a model keeps for a context.
struct ModelState {
  virtual ~ModelState() = default;
};

enum class Privilege : std::uint8_t { user, privileged };

class Context {
 public:
  Context(Adapter& adapter, ProcessId owner, Privilege privilege);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  /// Objects that `close` has not given back go regardless of executors.
  ~Context();

  [[nodiscard]] Adapter& adapter() const { return adapter_; }
  /// Its own on the adapter.
  [[nodiscard]] std::uint32_t number() const { return number_; }
  [[nodiscard]] ProcessId owner() const { return owner_; }
  [[nodiscard]] bool privileged() const { return privilege_ == Privilege::privileged; }

  template <class Kind, class... Arguments>
  Result<Kind*> create(Arguments&&... arguments) {
    SOFTHCA_TRY(adapter_.check_alive());
    SOFTHCA_TRY(adapter_.gate.pass());
    auto object = std::make_unique<Kind>(*this);
    SOFTHCA_TRY(object->create(std::forward<Arguments>(arguments)...));
    return static_cast<Kind*>(adopt(std::move(object)));
  }

  template <class Kind>
  Result<Kind*> find(Handle handle) const {
    SOFTHCA_LET(object, find(handle, Kind::object_kind));
    return static_cast<Kind*>(object);
  }
  /// One of its own, or one that it has imported.
  [[nodiscard]] Result<Object*> find(Handle handle, ObjectKind kind) const;

  /// Processes that share a device file have a context each, and may import each other's objects.
  void share_file_with(Context& other);
  template <class Kind>
  Result<Kind*> import(Handle handle) {
    const ObjectName name{Kind::object_kind, handle};
    if (find_shared(name) != nullptr) imported_.insert(name);
    return find<Kind>(handle);
  }
  [[nodiscard]] std::vector<Object*> imported(ObjectKind kind) const;

  template <class Kind, class Visitor>
  void for_each(Visitor visit) const {
    for (const auto& [handle, object] : objects_[raw(Kind::object_kind)]) {
      visit(static_cast<Kind&>(*object));
    }
  }
  [[nodiscard]] std::size_t count(ObjectKind kind) const { return objects_[raw(kind)].size(); }

  /// After Busy the object is unusable, and the call must be repeated.
  Result<EventsDelivered> destroy(Object& object);
  /// Destroys everything. False: something is busy, so call again.
  bool close();
  [[nodiscard]] bool closing() const { return closing_; }
  [[nodiscard]] bool empty() const;

  /// Its adapter is being removed. A program's context is dead from then on, and hears no more.
  /// The privileged one serves the adapter again when that comes back, but its objects do not.
  void disassociate();
  [[nodiscard]] bool disassociated() const { return disassociated_; }
  /// As `close`, but the consumer has yet to destroy the objects.
  bool reclaim();
  /// Once, for each object that `reclaim` has destroyed.
  std::optional<EventsDelivered> take_reclaimed(Handle handle, ObjectKind kind);

  /// An object's goes to its queue, and any other to all.
  void post(const Event& event);
  std::optional<Event> take_event(EventQueueId queue = {});
  [[nodiscard]] std::size_t events_queued(EventQueueId queue) const;
  EventQueueId add_event_queue(EventReader reader);
  /// The first one goes on without its reader.
  void remove_event_queue(EventQueueId queue);
  EventReader& reader_of(EventQueueId queue) { return event_queues_.at(queue).reader; }

  /// Where its owner shares what the provider writes to the doorbell pages; 0 if it does not.
  std::uint64_t doorbell_pages = 0;
  /// Of the rings that the present command names.
  Unshared unshared{};
  /// The range in which its next work queue gets a number, if that has room.
  std::weak_ptr<WqRange> wq_range;
  /// For the objects that the present command makes.
  EventQueueId event_queue{};
  /// False for one that stands in for a parent's, in the child of a fork.
  bool opened = false;
  std::unique_ptr<ModelState> model_state;
  /// Called before its consumer changes or destroys a QP.
  std::function<void(Handle)> before_qp_change;

 private:
  struct EventQueue {
    EventReader reader;
    std::map<std::uint64_t, Event> events;
  };

  using ObjectName = std::pair<ObjectKind, Handle>;

  Object* adopt(std::unique_ptr<Object> object);
  /// Among the objects of the others that share its file.
  [[nodiscard]] Object* find_shared(ObjectName name) const;
  bool leave_to_importer(Object& object);

  Adapter& adapter_;
  std::uint32_t number_ = adapter_.contexts_opened++;
  ProcessId owner_;
  Privilege privilege_;
  bool closing_ = false;
  bool disassociated_ = false;
  bool reclaimed_ = false;
  std::map<ObjectName, EventsDelivered> reclaimed_objects_;
  std::set<Context*> sharers_;
  std::set<ObjectName> imported_;
  std::array<std::unordered_map<Handle, std::unique_ptr<Object>>, raw(ObjectKind::process)>
      objects_;
  std::map<EventQueueId, EventQueue> event_queues_{{EventQueueId::first, {}}};
  std::uint32_t event_queues_added_ = 0;
  std::uint64_t events_posted_ = 0;
};

inline Adapter& Object::adapter() const { return context_->adapter(); }
inline void Object::post(EventType type) { context_->post({.type = type, .object = this}); }

}  // namespace softhca::adapter
