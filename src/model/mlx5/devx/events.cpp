#include "model/mlx5/devx/events.hpp"

#include <poll.h>

#include <string>

#include "adapter/queue_pair.hpp"
#include "base/big_endian.hpp"

namespace softhca::model::mlx5::devx {
namespace {

constexpr std::size_t max_subscriptions = 64;

/// An EQE.
struct EventEntry {
  static constexpr std::uint8_t completion = 0x0, cq_error = 0x4, port_change = 0x9;

  std::uint8_t reserved_1;
  std::uint8_t type;
  std::uint8_t reserved_2;
  std::uint8_t subtype;
  std::array<std::uint8_t, 28> reserved_3;
  Be32 failed_cq;
  Be32 reserved_4;
  /// In the top four bits.
  std::uint8_t port;
  std::array<std::uint8_t, 2> reserved_5;
  /// An overrun is the only error.
  std::uint8_t cq_syndrome;
  std::array<std::uint8_t, 12> reserved_6;
  /// Of a QP, an SRQ, or a CQ that has a completion.
  Be32 number;
  Be32 reserved_7;
};
static_assert(sizeof(EventEntry) == 64);

struct EventCode {
  EventType meaning;
  std::uint8_t type;
  std::uint8_t subtype = 0;
};

constexpr std::array event_codes{
    EventCode{EventType::path_migrated, 0x1},
    EventCode{EventType::communication_established, 0x2},
    EventCode{EventType::send_queue_drained, 0x3},
    EventCode{EventType::cq_error, EventEntry::cq_error},
    EventCode{EventType::qp_fatal, 0x5},
    EventCode{EventType::path_migration_failed, 0x7},
    EventCode{EventType::device_fatal, 0x8},
    EventCode{EventType::port_error, EventEntry::port_change, 1},
    EventCode{EventType::port_active, EventEntry::port_change, 4},
    EventCode{EventType::lid_change, EventEntry::port_change, 6},
    EventCode{EventType::pkey_change, EventEntry::port_change, 7},
    EventCode{EventType::gid_change, EventEntry::port_change, 8},
    EventCode{EventType::client_reregister, EventEntry::port_change, 9},
    EventCode{EventType::qp_invalid_request, 0x10},
    EventCode{EventType::qp_access_error, 0x11},
    EventCode{EventType::last_wqe_reached, 0x13},
    EventCode{EventType::srq_limit_reached, 0x14}};

/// Any other descriptor could make the daemon wait.
bool is_eventfd(int fd) {
  constexpr std::string_view wanted = "anon_inode:[eventfd]";
  std::array<char, wanted.size() + 1> name{};
  const std::string path = "/proc/self/fd/" + std::to_string(fd);
  ::syscall(SYS_readlinkat, -1, path.c_str(), name.data(), name.size());
  return std::string_view(name.data(), wanted.size()) == wanted;
}

void count_event(int counter) {
  const std::uint64_t one = 1;
  if (pollfd room{counter, POLLOUT}; ::poll(&room, 1, 0) == 1) {
    ::syscall(SYS_write, counter, &one, sizeof one);
  }
}

}  // namespace

Events& Events::of(adapter::Context& context) {
  if (!context.model_state) context.model_state = std::make_unique<Events>(context);
  return static_cast<Events&>(*context.model_state);
}

Events::Events(adapter::Context& context)
    : queue_(context.add_event_queue({.on_added = [this, &context] {
        if (const auto event = context.take_event(queue_)) announce(*event);
      }})) {}

Events::Source Events::source_of(const adapter::Object* object) {
  return object != nullptr ? Source{object->kind(), object->handle()} : Source{};
}

Result<> Events::subscribe(const adapter::Object* object, std::vector<Subscription> subscriptions) {
  const Source source = source_of(object);
  for (auto [at, end] = subscriptions_.equal_range(source); at != end;) {
    at = at->second.channel.expired() ? subscriptions_.erase(at) : std::next(at);
  }
  SOFTHCA_TRY(at_most(Quantity::subscriptions, subscriptions_.count(source) + subscriptions.size(),
                      max_subscriptions));
  for (const Subscription& wanted : subscriptions) {
    SOFTHCA_TRY(at_most(Quantity::event, wanted.event, UINT8_MAX));
    if (wanted.counter && !is_eventfd(wanted.counter.get())) {
      return refuse(reasons::SystemError{EINVAL});
    }
  }
  for (Subscription& wanted : subscriptions) subscriptions_.emplace(source, std::move(wanted));
  return {};
}

void Events::forget(ObjectKind kind, adapter::Handle handle) {
  if (handle == adapter::Handle{}) return;
  for (auto [at, end] = subscriptions_.equal_range({kind, handle}); at != end;
       at = subscriptions_.erase(at)) {
    if (const auto channel = at->second.channel.lock()) channel->withdraw(&at->second);
  }
}

void Events::announce_completions(const adapter::CompletionQueue& cq) {
  const EventEntry entry{.type = EventEntry::completion, .number = raw(cq.number())};
  for (std::uint32_t left = cq.record().events.exchange({}).waiting; left != 0; --left) {
    deliver(&cq, entry.type, bytes_in(entry));
  }
}

void Events::announce(const adapter::Event& event) {
  const auto* code = std::ranges::find(event_codes, event.type, &EventCode::meaning);
  if (code == event_codes.end()) return;
  EventEntry entry{.type = code->type,
                   .subtype = code->subtype,
                   .port = static_cast<std::uint8_t>(event.port << 4)};
  const ObjectKind kind = source_of(event.object).first;
  if (kind == ObjectKind::queue_pair) {
    entry.number = raw(static_cast<adapter::QueuePair*>(event.object)->core().number());
  } else if (kind == ObjectKind::shared_receive_queue) {
    entry.number = raw(static_cast<adapter::SharedReceiveQueue*>(event.object)->number());
  } else if (kind == ObjectKind::completion_queue) {
    entry.failed_cq = raw(static_cast<adapter::CompletionQueue*>(event.object)->number());
    entry.cq_syndrome = 1;
  }
  deliver(event.object, entry.type, bytes_in(entry));
}

void Events::deliver(const adapter::Object* object, std::uint8_t event, ByteView entry) {
  for (auto [at, end] = subscriptions_.equal_range(source_of(object)); at != end; ++at) {
    const Subscription& subscription = at->second;
    const auto channel = subscription.channel.lock();
    if (subscription.event != event || !channel) continue;
    if (subscription.counter) {
      count_event(subscription.counter.get());
      continue;
    }
    Bytes record = to_bytes(subscription.cookie);
    record.insert(record.end(), entry.begin(), entry.end());
    channel->post(&subscription, std::move(record));
  }
}

}  // namespace softhca::model::mlx5::devx
