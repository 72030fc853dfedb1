// From a doorbell to a completion: a library over the shared state, run by whichever thread has
// work for it.
#pragma once

#include "engine/fast_path.hpp"
#include "queues/environment.hpp"

namespace softhca::engine {

using adapter::AdapterState;
using adapter::QpRecord;
using queues::name_of;
using queues::Surroundings;
using queues::Tuning;

class Wire;
struct Workspace;

/// Thread-safe.
class Engine : public queues::Environment {
 public:
  Engine(const adapter::Site& site, Surroundings& surroundings, const Tuning& tuning);
  ~Engine();

  /// Carries out what has been posted to the QP's send queue, from start to completion.
  void ring(AdapterState& adapter, QpRecord& qp) {
    const KnownConnection* holder = holder_.load(std::memory_order_relaxed);
    if (holder != nullptr && holder->sends.qp != &qp) [[unlikely]] {
      release_holder();
    }
    doorbells_[adapter.index].ring(*this, adapter, qp, doorbells_[adapter.index].known);
  }
  /// Carries out the posts that are held for a batch. False if there are none.
  bool release_posts() {
    return holder_.load(std::memory_order_relaxed) != nullptr && (release_holder(), true);
  }
  /// Call it after posting receives: in the error state they are flushed.
  void receives_posted(AdapterState& adapter, QpRecord& qp) {
    // Orders the consumer's record before the state, against a flush that does the opposite.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (qp.connection.state.load() == QpState::error || !qp.allowances.load().known) [[unlikely]] {
      attend_receives(adapter, qp);
    }
  }
  /// `Notify::none` takes the request from the consumer's record. False: the CQ was busy.
  bool arm(AdapterState& adapter, adapter::CqRecord& cq, Notify notify);

  /// For strict mode: ends the QP's pause early. What it then still holds back waits until
  /// `hold_until`.
  void resume(AdapterState& adapter, QpRecord& qp, Instant hold_until);

  /// For the fabric's owner: runs the QP's timer and flushes. Returns when to call it again.
  Instant attend(AdapterState& adapter, QpRecord& qp, Instant now);
  /// The position of a request that waits for a doorbell.
  std::optional<std::uint32_t> unrung_request(AdapterState& adapter, QpRecord& qp);

  /// Null unless the fabric reaches other machines.
  [[nodiscard]] Wire* wire() const { return wire_; }
  void set_wire(Wire* wire) { wire_ = wire; }

 private:
  using Ring = void (*)(Engine&, AdapterState&, QpRecord&, KnownConnection*);
  struct Doorbell {
    Ring ring;
    /// One for each QP that there could be. Only those of QPs that send take memory.
    KnownConnection* known;
  };

  // fast_path.cpp has the first two.
  static Ring ring_for(adapter::ModelId model);
  template <class Codec>
  static void ring_with(Engine& engine, AdapterState& adapter, QpRecord& qp, KnownConnection* all);
  /// `known` is brought up to date, unless it is null.
  static void ring_in_general(Engine& engine, AdapterState& adapter, QpRecord& qp,
                              KnownConnection* known);

  // streams.cpp has these four. The first three need the QP's sending lock.
  using CarryPosted = bool (*)(const Engine&, KnownConnection&);
  /// False if the general way has to go on, as for the next one.
  bool ring_stream(KnownConnection& known, CarryPosted carry_posted);
  bool carry_batches(KnownConnection& known);
  bool hold_post(KnownConnection& known);
  void release_holder();

  Workspace& workspace_of(const queues::LeasedExecutor& executor);
  Instant run(AdapterState& adapter, QpRecord& qp, std::optional<Instant> timer_check);
  bool flush_receives(queues::LeasedExecutor& executor, AdapterState& adapter, QpRecord& qp);
  void attend_receives(AdapterState& adapter, QpRecord& qp);
  /// Tells the fabric's owner of a deadline, unless it knows of an earlier one.
  void announce_deadline(AdapterState& adapter, QpRecord& qp, Instant deadline);

  Mapping known_connections_;
  std::array<Doorbell, adapter::max_adapters> doorbells_{};
  Wire* wire_ = nullptr;
  /// The one QP of this process whose posts may be held.
  std::atomic<KnownConnection*> holder_{};
  /// How often those have waited for the fabric's owner.
  std::atomic<std::uint32_t> misses_{};
  std::array<std::unique_ptr<Workspace>, memory::ProcessLeases::capacity> workspaces_;
};

}  // namespace softhca::engine
