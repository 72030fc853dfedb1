#include "engine/streams.hpp"

#include "engine/engine.hpp"
#include "engine/workspace.hpp"

namespace softhca::engine {
namespace {

using namespace std::chrono_literals;

/// Less than a peer needs to answer.
constexpr Duration at_once = 500ns;
constexpr std::uint32_t least_run = 32;
/// Fewer gain nothing by having waited.
constexpr std::uint32_t least_batch = 4;
constexpr Duration slowest_batch = 100us;
constexpr std::uint32_t most_misses = 8;
constexpr std::uint32_t batches_per_pardon = 4096;

constexpr std::uint32_t run_needed(std::uint32_t misses) { return least_run << 2 * misses; }

bool is_armed(AdapterState& adapter, adapter::Cqn cq) {
  return std::atomic_ref(adapter.cq(cq).armed).load(std::memory_order_relaxed) != Notify::none;
}

}  // namespace

bool Engine::hold_post(KnownConnection& known) {
  Stream& stream = known.stream;
  AdapterState& adapter = *known.sends.adapter;
  QpRecord& qp = *known.sends.qp;
  if (stream.held != 0 && stream.first_held != qp.sending.state.next) return false;
  if (stream.held == 0) {
    const Instant now = monotonic_now();
    if (stream.run < run_needed(misses_.load(std::memory_order_relaxed))) {
      stream.run = now - stream.since < at_once ? stream.run + 1
                                                : stream.run - std::min(stream.run, least_batch);
      return false;
    }
    if (is_armed(adapter, qp.send_cq) || is_armed(adapter, qp.receive_cq)) return false;
    stream.since = now;
    stream.first_held = qp.sending.state.next;
    qp.sending.held_until = now + Stream::longest_hold;
    announce_deadline(adapter, qp, qp.sending.held_until);
  }
  KnownConnection* holder = holder_.load(std::memory_order_relaxed);
  return (holder == &known ||
          (holder == nullptr && holder_.compare_exchange_strong(holder, &known))) &&
         ++stream.held < memory::CopyBatch::capacity;
}

bool Engine::carry_batches(KnownConnection& known) {
  Stream& stream = known.stream;
  QpRecord& qp = *known.sends.qp;
  KnownConnection* holder = &known;
  holder_.compare_exchange_strong(holder, nullptr);
  const bool was_held = std::exchange(stream.held, 0) != 0;
  const Duration waited = was_held ? monotonic_now() - stream.since : Duration{};
  // If the owner had to step in, the program has been kept waiting. It then takes more to try
  // again.
  const std::uint32_t misses = misses_.load(std::memory_order_relaxed);
  if (waited >= Stream::longest_hold && stream.first_held != qp.sending.state.next) {
    misses_.store(std::min(misses + 1, most_misses));
  } else if (was_held && ++stream.batches % batches_per_pardon == 0 && misses != 0) {
    misses_.store(misses - 1);
  }

  queues::LeasedExecutor executor(*this);
  Batch& batch = workspace_of(executor).batch;
  std::uint32_t carried = 0;
  while (known.holds(*this, qp)) {
    const std::uint32_t more = batch.carry(executor, known);
    if (more == 0) break;
    carried += more;
    executor.lease.renew();
  }
  if (waited > slowest_batch) {
    stream.run = 0;
  } else if (was_held && carried < least_batch) {
    stream.run -= std::min(stream.run, least_run);
  } else if (was_held) {
    // Enough to outlast the few posts that are left over after full batches.
    stream.run = run_needed(misses) + least_run;
  }
  stream.costly = carried != 0;
  return known.holds(*this, qp);
}

[[gnu::noinline]] bool Engine::ring_stream(KnownConnection& known, CarryPosted carry_posted) {
  if (tuning().holds_posts && hold_post(known)) return true;
  const bool done = carry_batches(known) && carry_posted(*this, known);
  if (!known.stream.costly) known.stream.run = 0;
  known.stream.since = monotonic_now();
  return done;
}

[[gnu::noinline]] void Engine::release_holder() {
  KnownConnection* known = holder_.exchange(nullptr);
  if (known == nullptr) return;
  AdapterState& adapter = *known->sends.adapter;
  QpRecord& qp = *known->sends.qp;
  const Locked locked(qp.sending.lock, site().locker);
  // Another thread may have destroyed it.
  if (!locked || qp.identity.load() == 0 || qp.owner != site().locker.self) return;
  if (!carry_batches(*known) ||
      codec_of(adapter).posted_opcode(known->sends.ring, qp.sending.state.next)) {
    announce_deadline(adapter, qp, run(adapter, qp, std::nullopt));
  }
}

}  // namespace softhca::engine
