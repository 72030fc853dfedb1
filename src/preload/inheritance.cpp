#include "preload/inheritance.hpp"

#include <infiniband/verbs.h>

#include <map>

namespace softhca::preload::inheritance {
namespace {

/// The objects of one process. Never destroyed, since its children read them.
struct Generation {
  const Generation* parent;
  ForkSafeList<Object> objects;
  /// The ancestors' objects. Most children exec, so it is filled on first use.
  std::map<std::pair<ObjectKind, std::uint32_t>, std::uint64_t> inherited;
};

constinit Generation* own = nullptr;

std::uint64_t user_handle_of(const uverbs::Destroy& request) {
  if (own == nullptr) return 0;
  for (const Generation* at = own->inherited.empty() ? own->parent : nullptr; at != nullptr;
       at = at->parent) {
    at->objects.for_each([](const Object& object) {
      own->inherited[{object.kind, object.handle}] = object.user_handle;
    });
  }
  const auto found = own->inherited.find({request.kind, raw(request.handle)});
  return found != own->inherited.end() ? found->second : 0;
}

}  // namespace

Entry* add(const Object& object) {
  if (own == nullptr) own = new Generation{};
  return own->objects.add(object);
}

void remove(Entry* entry) { own->objects.remove(entry); }

void after_fork_in_child() {
  if (own != nullptr) own = new Generation{own};
}

/// libibverbs waits until the program has acknowledged as many events as the response reports.
Result<> destroy(const uverbs::Destroy& request, const uverbs::ResponseBuffer& response) {
  const void* object = pointer_to(user_handle_of(request));
  std::array<std::uint32_t, 2> events{};
  if (object != nullptr && request.kind == ObjectKind::completion_queue) {
    const auto* cq = static_cast<const ibv_cq*>(object);
    events = {cq->comp_events_completed, cq->async_events_completed};
  } else if (object != nullptr && request.kind == ObjectKind::queue_pair) {
    events[0] = static_cast<const ibv_qp*>(object)->events_completed;
  } else if (object != nullptr) {
    events[0] = static_cast<const ibv_srq*>(object)->events_completed;
  }
  std::copy_n(bytes_in(events).begin(), std::min<std::size_t>(sizeof events, response.core_size),
              pointer_to(response.address));
  return {};
}

}  // namespace softhca::preload::inheritance
