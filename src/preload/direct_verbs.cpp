#include "preload/direct_verbs.hpp"

#include <sched.h>

#include "abi/control/doorbell_alarms.hpp"
#include "engine/wire.hpp"
#include "preload/interposer/doorbells.hpp"
#include "preload/session.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload {

void add_doorbell_alarm(Session& session, const OpenFile& file, std::uint64_t address) {
  if (file.id == control::FileId::none ||
      !session.engine().model_of(session.adapter(file.adapter)).limits().direct_verbs) {
    return;
  }
  const int saved = errno;
  control::Message request{.header = {.request = control::Request::add_alarm, .file = file.id},
                           .body = to_bytes(address)};
  if (request.descriptors.emplace_back(control::make_alarm(address))) {
    static_cast<void>(session.call(request));
  }
  errno = saved;
}

void PollerGate::close() {
  ++epoch_;
  while (inside_.load() != 0) ::sched_yield();
}

unsigned DirectPoller::poll() {
  // So that a process with thousands of QPs does not make each of its progress calls slow.
  constexpr std::size_t most_per_poll = 64;
  Session* session = Session::tidy();
  if (session == nullptr) return 0;
  engine::Engine& engine = session->engine();
  PollerGate& gate = session->poller_gate;
  if (queues_.empty() && session == session_ && gate.epoch_.load() == epoch_) return 0;
  unsigned moved = 0;
  ++gate.inside_;
  if (const std::uint32_t epoch = gate.epoch_.load(); epoch % 2 == 0) {
    if (epoch != epoch_ || session != session_) [[unlikely]] {
      epoch_ = epoch;
      session_ = session;
      find_queues(engine);
    }
    for (std::size_t left = std::min(queues_.size(), most_per_poll); left != 0; --left) {
      if (++next_ >= queues_.size()) next_ = 0;
      if (serve(engine, queues_[next_])) ++moved;
    }
    if (!queues_.empty() && interposer::pacer.note_waiting()) {
      const Queue& queue = queues_[offers_++ % queues_.size()];
      if (queue.qp->identity.load() != 0 && queue.qp->connection.parameters.shared_receives) {
        interposer::offer_slots(engine, queue.adapter->cq(queue.qp->receive_cq));
      }
    }
  }
  gate.inside_.fetch_sub(1, std::memory_order_release);
  if (queues_.empty()) return 0;
  if (strict::is_on) strict::polled_directly();

  // The rest is what a hooked poll does for a thread that spins.
  if (moved != 0) {
    interposer::pacer.note_completions(0, false);
  } else if (!session->use_idle_time() && (engine.wire() == nullptr || !engine.wire()->poll())) {
    interposer::pacer.note_empty_poll();
  }
  return moved;
}

void DirectPoller::find_queues(engine::Engine& engine) {
  queues_.clear();
  for (adapter::AdapterState& adapter : engine.fabric().adapters()) {
    if (!engine.model_of(adapter).limits().direct_verbs) continue;
    for (std::uint32_t word = 0; word < adapter.qp_records.size(); ++word) {
      for (std::uint64_t bits = adapter.qp_records[word].load(); bits != 0; bits &= bits - 1) {
        adapter::QpRecord& qp = adapter.qps[word * 64 + std::countr_zero(bits)];
        if (qp.identity.load() == 0 || qp.owner != engine.site().locker.self) continue;
        if (const adapter::RingView ring = engine.site().view(qp.owner, qp.send_ring)) {
          // So that the daemon leaves even its first request to the checks.
          auto unknown = adapter::Ringing::unknown;
          if (strict::is_on) qp.ringing.compare_exchange_strong(unknown, adapter::Ringing::polled);
          queues_.push_back({&adapter, &qp, &engine.codec_of(adapter), ring});
        }
      }
    }
  }
}

bool DirectPoller::serve(engine::Engine& engine, const Queue& queue) {
  adapter::QpRecord& qp = *queue.qp;
  const adapter::Ringing ringing = qp.ringing.load(std::memory_order_relaxed);
  if (ringing == adapter::Ringing::heard || qp.connection.state.load() < QpState::rts) return false;
  // Without the QP's lock, the codec must not keep notes.
  std::uint64_t notes = std::atomic_ref(qp.sending.notes).load(std::memory_order_relaxed);
  adapter::RingView ring = queue.ring;
  ring.notes = &notes;
  const std::uint32_t next = qp.sending.state.next;
  // A removed adapter's QPs are destroyed with no command of this process.
  if (!queue.codec->posted_opcode(ring, next) || qp.identity.load() == 0 ||
      qp.owner != engine.site().locker.self) {
    return false;
  }
  if (ringing != adapter::Ringing::polled) qp.ringing.store(adapter::Ringing::polled);
  if (strict::is_on) strict::found_direct_posts(*queue.adapter, qp);
  engine.ring(*queue.adapter, qp);
  engine.release_posts();
  return qp.sending.state.next != next;
}

}  // namespace softhca::preload
