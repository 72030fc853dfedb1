// What queues and links need from the process that runs them.
#pragma once

#include <algorithm>
#include <vector>

#include "adapter/completion_ring.hpp"
#include "queues/incident.hpp"

namespace softhca::queues {

using adapter::AdapterState;
using adapter::QpRecord;
using engine::Incident;
using engine::QpName;
using engine::RequestFacts;

inline QpName name_of(const AdapterState& adapter, const QpRecord& qp) {
  return {adapter.index, qp.identity.load()};
}

RequestFacts facts_of(const transport::SendWqe& wqe, QpType type);
RequestFacts facts_of(const transport::Burst& burst);

/// What differs between a program and the fabric's owner. None of it lies on the usual path.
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
  virtual void tell(ProcessId reader, engine::Tone tone, std::string_view text) = 0;

 protected:
  ~Surroundings() = default;
};

struct Tuning {
  /// How an executor keeps to a high rate limit; see link/tap/rate_pacer.hpp.
  enum class Pacing : std::uint8_t { none, by_waiting, by_timer };

  /// Bounds the time for which a lock or a key is held.
  std::uint32_t burst_bytes = 8U << 20;
  /// After this many bursts' worth of work, a doorbell leaves the rest to a timer.
  std::uint32_t bursts_per_turn = UINT32_MAX;
  /// How long a packet is in flight, for a receive that is posted a moment late.
  Duration flight_time{};
  /// QPs that have long been waiting for a receive try again no oftener than this, between them.
  Duration idle_retry_interval{};
  /// See engine/streams.hpp.
  bool holds_posts = false;
  Pacing pacing = Pacing::none;

  /// What a request counts for against `burst_bytes`.
  [[nodiscard]] std::uint64_t work_of(std::uint64_t bytes) const {
    return std::clamp<std::uint64_t>(bytes, least_work(), burst_bytes);
  }
  [[nodiscard]] std::uint32_t least_work() const { return burst_bytes / 256; }
};

/// Thins out the incidents that can happen once a packet. Thread-safe, and not exact.
class IncidentThrottle {
 public:
  /// How many such incidents there have been since the last that passed; 0 if this one is held
  /// back.
  std::uint32_t pass(const Incident& incident, Instant now);

 private:
  struct Slot {
    std::atomic<std::uint64_t> key;
    std::atomic<Instant> closed_until;
    std::atomic<std::uint32_t> held_back;
  };

  std::array<Slot, 251> slots_{};
};

/// Thread-safe.
class Environment {
 public:
  Environment(const adapter::Site& site, Surroundings& surroundings, const Tuning& tuning);

  [[nodiscard]] const adapter::Site& site() const { return site_; }
  [[nodiscard]] adapter::SharedFabric& fabric() const { return site_.fabric; }
  [[nodiscard]] std::uint32_t topology() const { return state_.topology.load(); }
  [[nodiscard]] Surroundings& surroundings() const { return surroundings_; }
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }
  static const adapter::Device& model_of(const AdapterState& adapter);
  [[nodiscard]] const adapter::Codec& codec_of(const AdapterState& adapter) const {
    return *codecs_[adapter.index];
  }

  /// Acts on what a CQ has said, once it is unlocked.
  void announce(AdapterState& adapter, adapter::CqRecord& cq, adapter::CqNews news) const;
  /// Has the fabric's owner attend to the QP.
  void delegate(AdapterState& adapter, const QpRecord& qp) const;
  /// For what can happen once a packet: a few a second get through.
  void report_sparingly(Incident incident) const;

 private:
  friend struct LeasedExecutor;

  adapter::Site site_;
  Surroundings& surroundings_;
  Tuning tuning_;
  adapter::FabricState& state_;
  memory::ProcessLeases& leases_;
  std::vector<const adapter::Codec*> codecs_;
  mutable IncidentThrottle throttle_;
};

/// A thread's lease, and what it needs to reach memory under it.
struct LeasedExecutor {
  explicit LeasedExecutor(const Environment& of)
      : lease(of.leases_), executor{of.state_.commons, of.site_.spaces, of.site_.locker, lease} {}

  memory::Reach reach(AdapterState& adapter) { return {executor, adapter.keys, adapter.index}; }
  /// No other thread of the process has this number meanwhile.
  [[nodiscard]] std::uint32_t number(const Environment& of) const {
    return lease.index_in(of.leases_);
  }
  /// Between two bursts, when nothing that has been resolved is still in use.
  void renew_if_crowded() {
    if (lease.crowded()) lease.renew();
  }

  memory::Lease lease;
  memory::Executor executor;
};

}  // namespace softhca::queues
