#include "diagnose/hangs.hpp"

#include <infiniband/verbs.h>

#include "adapter/queue_pair.hpp"
#include "diagnose/calls.hpp"
#include "diagnose/causes.hpp"

namespace softhca::daemon {
namespace {

using control::Wait;

constexpr Duration hang_look_period = std::chrono::milliseconds(500);
constexpr std::size_t most_waits = 16;
constexpr std::size_t most_ack_waits = 4096;

/// The start of librdmacm's own struct around an id, the same in releases 44 to 65. If that
/// changes, the handle no longer matches, and nothing is said.
struct LibraryId {
  /// An rdma_cm_id, whose header cannot be included beside the kernel's.
  std::array<std::byte, 416> id;
  void* device;
  void* connect;
  std::size_t connect_size;
  int events_completed;
  int connect_error;
  int sync;
  pthread_cond_t condition;
  pthread_mutex_t mutex;
  std::uint32_t handle;
};

std::string cq_condition(adapter::Adapter& adapter, adapter::Cqn cq) {
  const adapter::CqRecord& record = adapter.state().cq(cq);
  const std::uint32_t unread = completions_unread(adapter, cq);
  const std::string held = count_of(unread, "completion");
  if (record.overrun.load()) return cq_name(cq) + " has overrun, and takes no more completions";
  if (record.armed == Notify::none) {
    return say(
        "{} holds {} and is not armed, so it raises no event: call ibv_req_notify_cq, then poll",
        {cq_name(cq), held});
  }
  if (unread == 0) return cq_name(cq) + " is armed and empty";
  if (record.armed == Notify::solicited) {
    return say("{} holds {}, and is armed only for those with IBV_SEND_SOLICITED",
               {cq_name(cq), held});
  }
  return say(
      "{} holds {} from before it was armed, and only a new one raises an event: poll until it "
      "is empty after each ibv_req_notify_cq",
      {cq_name(cq), held});
}

/// All that it can have been waiting for is a message.
bool awaits_message(const Qp& qp) {
  return qp.state() != QpState::error && receives_of(qp).waiting != 0 && !qp.oldest_request() &&
         completions_unread(qp.adapter(), qp.record().receive_cq) == 0;
}

struct ChannelView {
  Lines conditions;
  /// Completions lie there, and no event will tell of them.
  bool has_missed = false;
  std::uint64_t progress = 0;
};

ChannelView view_of(adapter::Adapter& adapter, adapter::ChannelId channel) {
  ChannelView view;
  bool any_armed = false, any_unread = false;
  for (const auto& [number, cq] : adapter.cqs) {
    const adapter::CqRecord& record = cq->record();
    if (record.channel.load() != channel) continue;
    const std::uint32_t unread = completions_unread(adapter, number);
    if (view.conditions.size() < most_waits)
      view.conditions.push_back(cq_condition(adapter, number));
    view.progress +=
        (std::uint64_t{unread} << 32) + record.produced + record.events.load().delivered;
    view.has_missed = view.has_missed || (unread != 0 && record.armed == Notify::any);
    any_armed = any_armed || record.armed != Notify::none || record.events.load().waiting != 0;
    any_unread = any_unread || unread != 0;
  }
  view.has_missed = view.has_missed || (any_unread && !any_armed);
  std::ranges::sort(view.conditions);
  if (view.conditions.empty()) view.conditions = {"no CQ uses the channel"};
  return view;
}

}  // namespace

void Hangs::destroyed(const adapter::Object& object, const adapter::EventsDelivered& delivered) {
  if (object.context().closing() || object.user_handle == 0 ||
      delivered.asynchronous + delivered.completion == 0) {
    return;
  }
  const auto owe = [&](const std::string& call, std::string_view remedy, std::uint32_t events,
                       std::size_t counter, std::size_t handle) {
    add({object.context().owner(), call, remedy, object.user_handle + counter, events,
         object.user_handle + handle, raw(object.handle())});
  };
  constexpr std::string_view asynchronous = "ibv_ack_async_event";
  if (object.kind() == ObjectKind::completion_queue) {
    const std::string call =
        say("ibv_destroy_cq({})",
            {cq_name(static_cast<const adapter::CompletionQueue&>(object).number())});
    owe(call, "ibv_ack_cq_events", delivered.completion, offsetof(ibv_cq, comp_events_completed),
        offsetof(ibv_cq, handle));
    owe(call, asynchronous, delivered.asynchronous, offsetof(ibv_cq, async_events_completed),
        offsetof(ibv_cq, handle));
  } else if (object.kind() == ObjectKind::queue_pair) {
    owe(say("ibv_destroy_qp({})", {static_cast<const adapter::QueuePair&>(object).core().number()}),
        asynchronous, delivered.asynchronous, offsetof(ibv_qp, events_completed),
        offsetof(ibv_qp, handle));
  } else if (object.kind() == ObjectKind::shared_receive_queue) {
    owe("ibv_destroy_srq", asynchronous, delivered.asynchronous,
        offsetof(ibv_srq, events_completed), offsetof(ibv_srq, handle));
  }
}

void Hangs::destroyed(const ucma::Context& id) {
  add({id.channel->owner, "rdma_destroy_id", "rdma_ack_cm_event",
       id.uid + offsetof(LibraryId, events_completed), id.events_reported,
       id.uid + offsetof(LibraryId, handle), raw(id.id->handle)});
}

void Hangs::add(AckWait wait) {
  if (wait.delivered != 0 && ack_waits_.size() < most_ack_waits && explain(wait)) {
    ack_waits_.push_back(std::move(wait));
  }
}

std::optional<Explanation> Hangs::explain(const AckWait& wait) const {
  const auto word_at = [&](std::uint64_t address) -> std::optional<std::uint32_t> {
    std::uint32_t word = 0;
    if (!scene_.read(wait.owner, address, std::as_writable_bytes(std::span(&word, 1)))) return {};
    return word;
  };
  const std::uint32_t acknowledged = word_at(wait.counter).value_or(wait.delivered);
  if (acknowledged >= wait.delivered || word_at(wait.handle_address) != wait.handle) return {};
  return Explanation{wait.call + " waits for events to be acknowledged",
                     {say("the program has taken {} and acknowledged {}: call {} for each first",
                          {count_of(wait.delivered, "event"), acknowledged, wait.remedy})}};
}

std::vector<Wait> Hangs::blocked_threads(ProcessId process) const {
  const Scene::Program* program = scene_.program(process);
  control::WaitTable table{};
  if (program == nullptr ||
      !scene_.read(process, program->waits, std::as_writable_bytes(std::span(table)))) {
    return {};
  }
  std::vector<Wait> waits;
  std::ranges::copy_if(table, std::back_inserter(waits), [&](const Wait& wait) {
    return wait.kind != Wait::Kind::none && wait.adapter < scene_.core().adapters().size();
  });
  return waits;
}

void Hangs::look_for_lost_events() {
  const auto before = std::exchange(suspects_, {});
  for (const auto& [process, program] : scene_.programs()) {
    if (program.ended) continue;
    for (const Wait& wait : blocked_threads(process)) {
      if (wait.kind != Wait::Kind::completion_event) continue;
      const adapter::ChannelId channel{wait.channel};
      ChannelView view = view_of(scene_.core().adapters()[wait.adapter], channel);
      if (!view.has_missed) continue;
      const auto former = before.find(channel);
      const bool same = former != before.end() && former->second.progress == view.progress;
      const unsigned looks = same ? former->second.looks + 1 : 0;
      suspects_[channel] = {view.progress, looks};
      if (looks != 2) continue;
      journal_.tell(process, Tone::explanation,
                    {"ibv_get_cq_event waits for an event, while completions wait to be polled",
                     std::move(view.conditions)});
    }
  }
}

Instant Hangs::step(Instant now) {
  if (!scene_.has_programs()) return never;
  if (now < next_look_) return next_look_;
  std::erase_if(ack_waits_, [&](const AckWait& wait) { return !explain(wait); });
  for (AckWait& wait : ack_waits_) {
    if (!std::exchange(wait.seen, true) || std::exchange(wait.told, true)) continue;
    if (auto explanation = explain(wait)) {
      journal_.tell(wait.owner, Tone::explanation, std::move(*explanation));
    }
  }
  look_for_lost_events();
  // With very many programs, looking must stay a small share of the time.
  return next_look_ = now + std::max(hang_look_period, 200 * (scene_.core().now() - now));
}

void Hangs::add_qp_waits(const Qp& qp, std::vector<Explanation>& waits) const {
  const transport::RequesterState& state = qp.record().sending.state;
  if (qp.state() == QpState::error) return;
  if (const auto request = qp.oldest_request()) {
    const std::string what = say("{} on {}", {operation_name(request->opcode), qp.number()});
    const auto since = incidents_.stalled_since(qp);
    if (qp.state() < QpState::rts || (qp.state() == QpState::sqd && !state.draining)) {
      waits.push_back({say("{} waits for the QP to go from {} to RTS", {what, qp.state()})});
    } else if (since) {
      const bool not_ready = state.timer == transport::Timer::receiver_not_ready;
      waits.push_back(
          {say("{} has waited {} for {}",
               {what, scene_.core().now() - *since, not_ready ? "a receive (RNR)" : "an answer"}),
           not_ready ? not_ready_cause(scene_, qp) : silence_cause(scene_, qp)});
    }
    return;
  }
  const std::uint32_t receives = qp.parameters().shared_receives ? 0 : receives_of(qp).waiting;
  if (receives == 0) return;
  const std::string what = say("{} has {} posted", {qp.number(), count_of(receives, "receive")});
  const auto peer = scene_.peer_of(qp);
  if (qp.state() < QpState::rtr) {
    waits.push_back({say("{}, and gets no message while it is in {}", {what, qp.state()})});
  } else if (!is_connected(qp.type())) {
    const std::string& lost = std::as_const(scene_).notes(qp.name()).last_error;
    if (!lost.empty()) waits.push_back({what + ", and a datagram has been lost", {lost}});
  } else if (peer && peer->state() != QpState::rts) {
    waits.push_back({what + ", and its peer cannot send",
                     {say("{} {}", {scene_.who(*peer), condition_of(scene_, *peer)})}});
  } else if (!peer && !qp.record().sending.route.foreign &&
             scene_.former_qp(qp.record().destination) != nullptr) {
    waits.push_back(
        {what + ", and its peer has gone", absence_cause(scene_, qp.record().destination)});
  }
}

std::vector<Explanation> Hangs::waits_of(ProcessId process, const ucma::Device& cm) const {
  std::vector<Explanation> waits;
  for (const AckWait& wait : ack_waits_) {
    if (wait.owner != process) continue;
    if (auto explanation = explain(wait)) waits.push_back(std::move(*explanation));
  }
  std::set<adapter::ChannelId> shown;
  for (const Wait& wait : blocked_threads(process)) {
    if (wait.kind == Wait::Kind::completion_event) {
      const adapter::ChannelId channel = *shown.insert(adapter::ChannelId{wait.channel}).first;
      waits.push_back({"a thread is blocked in ibv_get_cq_event",
                       view_of(scene_.core().adapters()[wait.adapter], channel).conditions});
    } else if (wait.kind == Wait::Kind::cm_event) {
      waits.push_back(
          {"a thread is blocked in rdma_get_cm_event", cm_conditions(scene_, cm, process)});
    } else {
      waits.push_back({"a thread is blocked in ibv_get_async_event"});
    }
  }
  for (const adapter::Context* context : scene_.contexts_of(process)) {
    // A wait in poll or epoll cannot be seen, and its cause can.
    context->for_each<adapter::CompletionQueue>([&](const adapter::CompletionQueue& cq) {
      const adapter::CqRecord& record = cq.record();
      const adapter::ChannelId channel = record.channel.load();
      const bool silent = channel != adapter::ChannelId::none && !shown.contains(channel) &&
                          record.events.load().waiting == 0 &&
                          completions_unread(context->adapter(), cq.number()) != 0;
      if (record.overrun.load()) {
        waits.push_back({cq_condition(context->adapter(), cq.number()),
                         overrun_cause(context->adapter(), cq.number())});
      } else if (silent && waits.size() < most_waits) {
        waits.push_back({cq_condition(context->adapter(), cq.number())});
      }
    });
  }
  Lines receivers;
  for (const Qp& qp : scene_.qps_of(process)) {
    if (waits.size() >= most_waits) break;
    const std::size_t before = waits.size();
    add_qp_waits(qp, waits);
    if (waits.size() == before && awaits_message(qp)) receivers.push_back(Word(qp.number()).text);
  }
  if (!receivers.empty()) {
    waits.push_back({say("no message has come for the receives of {}", {list_of(receivers)})});
  }
  return waits;
}

}  // namespace softhca::daemon
