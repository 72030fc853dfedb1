#include "diagnose/scene.hpp"

#include "adapter/queue_pair.hpp"
#include "adapter/regions.hpp"
#include "fabric/routing.hpp"

namespace softhca::daemon {
namespace {

/// Reads a send queue and changes nothing, not even the codec's notes.
class SendQueueReader {
 public:
  explicit SendQueueReader(const Qp& qp)
      : qp_(qp),
        ring_(qp.adapter().site().view(qp.record().owner, qp.record().send_ring)),
        notes_(qp.record().sending.notes) {
    ring_.notes = &notes_;
  }

  bool read(std::uint32_t index) {
    // A provider need not prepare its queue before INIT.
    return ring_ && qp_.state() != QpState::reset &&
           qp_.adapter().model().codec().fetch_send(ring_, index, qp_.type(), request);
  }

  transport::SendWqe request;

 private:
  const Qp& qp_;
  adapter::RingView ring_;
  std::uint64_t notes_;
};

Receives count_receives(adapter::Adapter& adapter, ProcessId owner, const adapter::Ring& ring,
                        std::uint32_t consumed) {
  const adapter::RingView view = adapter.site().view(owner, ring);
  return {consumed, view ? adapter.model().codec().receives_posted(view, consumed) : 0};
}

void remember(std::deque<Scene::Departure>& departures, const Scene::Departure& departure) {
  if (departures.size() == Scene::memory) departures.pop_front();
  departures.push_back(departure);
}

const Scene::Departure* latest(const std::deque<Scene::Departure>& departures, auto matches) {
  const auto found = std::find_if(departures.rbegin(), departures.rend(), matches);
  return found != departures.rend() ? &*found : nullptr;
}

}  // namespace

ProcessId Qp::owner() const {
  return core_->handles.empty() ? record().owner : core_->handles.front()->context().owner();
}

bool Qp::has_received() const {
  return record().receiving.state.message_count != 0 || receives_of(*this).consumed != 0;
}

std::uint32_t Qp::sends_outstanding() const {
  SendQueueReader queue(*this);
  std::uint32_t count = 0;
  for (std::uint32_t index = record().sending.state.oldest;
       count < record().send_ring.count && queue.read(index); index += queue.request.span) {
    ++count;
  }
  return count;
}

std::optional<RequestFacts> Qp::oldest_request() const {
  SendQueueReader queue(*this);
  if (!queue.read(record().sending.state.oldest)) return std::nullopt;
  return queues::facts_of(queue.request, type());
}

std::uint32_t Qp::unsignaled_run(std::uint32_t most) const {
  SendQueueReader queue(*this);
  std::uint32_t end = record().sending.state.oldest;
  for (std::uint32_t left = sends_outstanding(); left != 0 && queue.read(end); --left) {
    end += queue.request.span;
  }
  // A WQE may take several positions, and only its first says how many.
  const auto step_back = [&] {
    constexpr std::uint32_t longest_span = 16;
    for (std::uint32_t span = 1; span <= longest_span && queue.read(end - span); ++span) {
      if (queue.request.malformed || queue.request.span != span) continue;
      end -= span;
      return true;
    }
    return false;
  };
  std::uint32_t run = 0;
  while (!parameters().signal_all && run < most && step_back() && !queue.request.signaled) ++run;
  return run;
}

Receives receives_of(const Qp& qp) {
  const adapter::QpRecord& record = qp.record();
  if (qp.type() == QpType::xrc_target) return {};
  if (qp.parameters().shared_receives) {
    return receives_of(qp.adapter(), qp.adapter().state().srq(record.srq));
  }
  return count_receives(qp.adapter(), record.owner, record.receive_ring,
                        record.receiving.hold.load().position);
}

Receives receives_of(adapter::Adapter& adapter, const adapter::SrqRecord& srq) {
  return count_receives(adapter, srq.owner, srq.ring, srq.cursor.load().consumed);
}

std::uint32_t completions_unread(adapter::Adapter& adapter, adapter::Cqn cq) {
  if (!adapter.cqs.contains(cq)) return 0;
  const adapter::CqRecord& record = adapter.state().cq(cq);
  const adapter::RingView view = adapter.site().view(record.owner, record.ring);
  const std::uint32_t unread =
      view && !record.ignores_overrun
          ? adapter.model().codec().completions_unread(view, record.produced)
          : 0;
  // More means that the consumer has overtaken the count that was read.
  return unread <= record.capacity ? unread : 0;
}

std::string port_name(const adapter::Adapter& adapter, PortNumber port) {
  return say("{}:{}", {adapter.name(), port});
}

std::string cq_name(adapter::Cqn cq) { return "CQ " + hex(raw(cq)); }

void Scene::attached(ProcessId process, int pid, const std::string& name, const std::string& host) {
  programs_[process] = {.pid = pid, .name = name, .host = host};
}

void Scene::ended(ProcessId process) {
  Program* ending = program(process);
  if (ending == nullptr) return;
  ending->ended = core_.now();
  ended_.push_back(process);
  if (ended_.size() <= memory) return;
  programs_.erase(ended_.front());
  ended_.pop_front();
}

void Scene::resetting(const Qp& qp) {
  if (qp.state() == QpState::reset || qp.parameters().shared_receives) return;
  if (const std::uint32_t waiting = receives_of(qp).waiting) notes(qp.name()).discarding = waiting;
}

void Scene::follow_addresses() {
  const std::uint32_t topology = core_.fabric().state().topology.load();
  if (std::exchange(topology_, topology) == topology) return;
  for (adapter::Adapter& adapter : core_.adapters()) {
    for (const adapter::Port& port : adapter.ports()) {
      if (!port.ethernet()) continue;
      std::vector<Gid>& known = gids_[{adapter.state().index, port.number()}];
      known.resize(std::max<std::size_t>(known.size(), port.record().gids_used.load()));
      for (std::size_t index = 0; index < known.size(); ++index) {
        const Gid former = std::exchange(known[index], port.record().gids[index].gid);
        if (former.empty() || former == known[index]) continue;
        if (removed_gids_.size() == memory) removed_gids_.pop_front();
        removed_gids_.push_back({adapter.state().index, port.number(), index, former, core_.now()});
      }
    }
  }
}

void Scene::modified(const Qp& qp, const QpChange& asked) {
  if (Program* owner = program(qp.owner())) owner->tried_qp_out = false;
  if (asked.state == QpState::reset) {
    const auto former = notes_.extract(qp.name());
    if (former && former.mapped().discarding != 0)
      notes(qp.name()).discarded_receives = former.mapped().discarding;
  } else if (asked.state == QpState::error) {
    QpNotes& known = notes(qp.name());
    if (!known.moved_to_error) known.moved_to_error = core_.now();
  } else if (asked.mtu && bytes_of(*asked.mtu) > qp.parameters().mtu) {
    notes(qp.name()).asked_mtu = asked.mtu;
  } else if (const auto known = notes_.find(qp.name()); known != notes_.end()) {
    if (qp.state() == QpState::rts) known->second.failure.clear();
  }
}

void Scene::destroyed(const adapter::Object& object) {
  Departure departure{.adapter = object.adapter().state().index,
                      .kind = object.kind(),
                      .owner = object.context().owner(),
                      .when = core_.now(),
                      .closed = object.context().closing()};
  if (object.kind() == ObjectKind::region || object.kind() == ObjectKind::window) {
    departure.number = static_cast<const adapter::KeyedObject&>(object).key();
    remember(former_keys_, departure);
  } else if (object.kind() == ObjectKind::queue_pair) {
    const Qp qp(object.adapter(), static_cast<const adapter::QueuePair&>(object).core());
    if (qp.core().handles.size() > 1) return;
    departure.number = raw(qp.number());
    departure.had_received = std::ranges::any_of(
        qp.record().receiving.traffic,
        [](const adapter::Traffic& traffic) { return traffic.received_packets.get() != 0; });
    remember(former_qps_, departure);
    notes_.erase(qp.name());
    if (Program* owner = program(departure.owner)) {
      owner->tried_qp_out = qp.state() == QpState::reset;
    }
  }
}

Scene::Program* Scene::program(ProcessId process) {
  const auto found = programs_.find(process);
  return found != programs_.end() ? &found->second : nullptr;
}

const Scene::Program* Scene::program(ProcessId process) const {
  const auto found = programs_.find(process);
  return found != programs_.end() ? &found->second : nullptr;
}

bool Scene::read(ProcessId process, std::uint64_t address, std::span<std::byte> to) const {
  const memory::SpaceHandles* handles = core_.handles_of(process);
  return handles != nullptr && ::pread(handles->memory_file.get(), to.data(), to.size(),
                                       static_cast<off_t>(address)) == std::ssize(to);
}

std::optional<Qp> Scene::find(QpName name) const {
  if (name.identity == 0 || name.adapter >= core_.adapters().size()) return std::nullopt;
  adapter::Adapter& adapter = core_.adapters()[name.adapter];
  const auto found = adapter.qps.find(adapter.state().index_of_qp(name.identity));
  if (found == adapter.qps.end() || found->second->identity() != name.identity) return std::nullopt;
  return Qp(adapter, *found->second);
}

std::optional<Qp> Scene::find(Qpn number) const {
  for (std::uint32_t adapter = 0; adapter < core_.adapters().size(); ++adapter) {
    const auto qp = find({adapter, raw(number)});
    if (qp && !is_special(qp->type())) return qp;
  }
  return std::nullopt;
}

std::optional<Qp> Scene::peer_of(const Qp& qp) const {
  const adapter::QpRecord& record = qp.record();
  if (!is_connected(qp.type()) || qp.state() < QpState::rtr) return std::nullopt;
  Reason why;
  const adapter::Route route =
      fabric::resolve(core_.fabric(), qp.adapter().state(), record.path(), record.destination, why);
  if (route.to_port == 0) return std::nullopt;
  // Ethernet ports share their addresses, so the first with the address need not have the QP.
  return route.reachable ? find({route.to_adapter, raw(record.destination)})
                         : find(record.destination);
}

std::vector<const adapter::Context*> Scene::contexts_of(ProcessId process) const {
  std::vector<const adapter::Context*> contexts;
  for (const adapter::Adapter& adapter : core_.adapters()) {
    for (const adapter::Context* context : adapter.contexts) {
      if (context->owner() == process) contexts.push_back(context);
    }
  }
  return contexts;
}

std::vector<Qp> Scene::qps_of(ProcessId process) const {
  std::vector<Qp> qps;
  for (const adapter::Context* context : contexts_of(process)) {
    context->for_each<adapter::QueuePair>(
        [&](const adapter::QueuePair& qp) { qps.emplace_back(context->adapter(), qp.core()); });
  }
  std::ranges::sort(qps, {}, &Qp::name);
  return qps;
}

const Scene::QpNotes& Scene::notes(QpName qp) const {
  static const QpNotes none;
  const auto found = notes_.find(qp);
  return found != notes_.end() ? found->second : none;
}

const Scene::Departure* Scene::former_qp(Qpn number) const {
  return latest(former_qps_, [&](const Departure& qp) { return qp.number == raw(number); });
}

const Scene::Departure* Scene::former_key(std::uint32_t adapter, std::uint32_t key) const {
  return latest(former_keys_, [&](const Departure& gone) {
    return gone.adapter == adapter && gone.number == key;
  });
}

std::string Scene::who(ProcessId process) const {
  if (process == core_.self()) return "the fabric's own agents";
  const Program* known = program(process);
  if (known == nullptr) return "a former process";
  return say("process {} ({}){}{}",
             {known->pid, known->name, known->host.empty() ? "" : " on ", known->host});
}

std::string Scene::who(const Qp& qp) const {
  return say("{} of {}", {qp.number(), who(qp.owner())});
}

std::string Scene::ago(Instant when) const { return say("{} earlier", {core_.now() - when}); }

}  // namespace softhca::daemon
