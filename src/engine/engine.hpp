// The silicon: a library over the shared state, run by whichever thread has work for it.
#pragma once

#include <vector>

#include "adapter/completion_ring.hpp"
#include "engine/incident.hpp"
#include "engine/lane.hpp"

namespace softhca::engine {

using adapter::AdapterState;
using adapter::QpRecord;

inline QpName name_of(const AdapterState& adapter, const QpRecord& qp) {
  return {adapter.index, qp.identity.load()};
}

class Wire;

/// What the engine needs from the process that runs it. None of it lies on the usual path.
class Surroundings {
 public:
  virtual Instant now() = 0;
  /// Something has been flagged for the fabric's owner.
  virtual void wake_owner() = 0;
  /// A CQ of this channel has one more event.
  virtual void signal(adapter::ChannelId channel) = 0;
  /// Returns once the fabric's owner has seen the state as it is now. Locks may be held.
  virtual void report(const Incident& incident) = 0;
  /// Writes a headline and its details, one a line, to the reader's standard error and the fabric's
  /// log. Messages that differ only in numbers collapse. Locks may be held.
  virtual void tell(ProcessId reader, Tone tone, std::string_view text) = 0;

 protected:
  ~Surroundings() = default;
};

struct Tuning {
  /// Bounds the time for which a lock or a key is held.
  std::uint32_t burst_bytes = 8U << 20;
  /// After this many bursts' worth of work, a doorbell leaves the rest to a timer.
  std::uint32_t bursts_per_turn = UINT32_MAX;
  /// How long a packet is in flight, for a receive that is posted a moment late.
  Duration flight_time{};
};

/// Thread-safe.
class Engine {
 public:
  Engine(const adapter::Site& site, Surroundings& surroundings, const Tuning& tuning);

  /// Carries out what has been posted to the QP's send queue, from start to completion.
  void ring(AdapterState& adapter, QpRecord& qp) {
    doorbell_of(adapter)(*this, adapter, qp, lanes_.of(adapter, qp));
  }
  /// `ring` for one model, with its codec melted in, for a caller that looks things up beforehand.
  using Doorbell = void (*)(Engine&, AdapterState&, QpRecord&, Lane&);
  [[nodiscard]] Doorbell doorbell_of(const AdapterState& adapter) const {
    return doorbells_[adapter.index];
  }
  [[nodiscard]] const Lanes& lanes() const { return lanes_; }
  /// Call it after posting receives: in the error state they are flushed.
  void receives_posted(AdapterState& adapter, QpRecord& qp) {
    // Orders the consumer's record before the state, against a flush that does the opposite.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (qp.connection.state.load() == QpState::error) [[unlikely]] {
      flush_receives_or_delegate(adapter, qp);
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

  [[nodiscard]] const adapter::Site& site() const { return site_; }
  [[nodiscard]] std::uint32_t topology() const { return topology_.load(); }
  [[nodiscard]] Surroundings& surroundings() const { return surroundings_; }
  /// Null unless the fabric reaches other machines.
  [[nodiscard]] Wire* wire() const { return wire_; }
  void set_wire(Wire* wire) { wire_ = wire; }
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }
  [[nodiscard]] const adapter::Model& model_of(const AdapterState& adapter) const {
    return *models_[adapter.index];
  }

  /// Acts on what a CQ has said, once it is unlocked.
  void announce(AdapterState& adapter, adapter::CqRecord& cq, adapter::CqNews news) const;
  void delegate(AdapterState& adapter, const QpRecord& qp) const;
  /// For what can happen once a packet: a few a second get through.
  void report_sparingly(Incident incident) const;
  /// The burst that `sender` has in hand will not arrive. The caller holds its sending lock.
  void report_drop(AdapterState& adapter, QpRecord& sender, QpName recipient,
                   const Reason& reason) const;

 private:
  // express.cpp has the first two.
  static Doorbell express_doorbell(adapter::ModelId model);
  template <class Codec>
  static void ring_express(Engine& engine, AdapterState& adapter, QpRecord& qp, Lane& lane);
  static void ring_transport(Engine& engine, AdapterState& adapter, QpRecord& qp, Lane& unused);

  void run_and_open_lane(memory::Lease& lease, AdapterState& adapter, QpRecord& qp, Lane& lane);
  void run_and_announce(memory::Lease& lease, AdapterState& adapter, QpRecord& qp);
  Instant run(memory::Executor& executor, AdapterState& adapter, QpRecord& qp,
              std::optional<Instant> timer_check);
  bool flush_receives(AdapterState& adapter, QpRecord& qp, memory::Executor& executor);
  void flush_receives_or_delegate(AdapterState& adapter, QpRecord& qp);

  adapter::Site site_;
  Surroundings& surroundings_;
  Tuning tuning_;
  const std::atomic<std::uint32_t>& topology_;
  memory::Commons& commons_;
  memory::ProcessLeases& leases_;
  std::vector<const adapter::Model*> models_;
  std::array<Doorbell, adapter::max_adapters> doorbells_{};
  Lanes lanes_;
  mutable IncidentThrottle throttle_;

  Wire* wire_ = nullptr;
};

}  // namespace softhca::engine
