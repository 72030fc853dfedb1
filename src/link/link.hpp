// What carries a requester's bursts: inside the fabric (local/), the same under capture or faults
// (tap/), or to another machine (udp/). Each delivers through a Receiver.
#pragma once

#include "queues/counting.hpp"
#include "queues/environment.hpp"

namespace softhca::link {

using adapter::AdapterState;
using adapter::QpRecord;
using adapter::Route;
using queues::count_received;
using queues::count_sent;
using queues::Environment;
using queues::LeasedExecutor;
using queues::name_of;
using queues::QpName;
using queues::Volume;
using queues::volume_of;
using transport::Answer;
using transport::Burst;
using transport::Outcome;

/// A QP whose sending lock the caller holds.
struct Sender {
  const Environment& environment;
  LeasedExecutor& executor;
  AdapterState& adapter;
  QpRecord& qp;
  transport::Requester& requester;
};

/// It lasts for one run of one QP's send queue.
class Link {
 public:
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  /// The most packets that the next burst may have. 0: an answer or a timer has to come first.
  virtual std::uint32_t room() = 0;
  /// Takes the requester's burst in hand, which it may shorten, and tells the requester what became
  /// of it. False if nothing more may be sent now.
  virtual bool send(Burst& burst) = 0;
  /// After the last burst. Returns when the QP has to be run again at the latest.
  virtual Instant finish() { return never; }

 protected:
  explicit Link(const Sender& sender)
      : environment_(sender.environment),
        executor_(sender.executor),
        adapter_(sender.adapter),
        qp_(sender.qp),
        requester_(sender.requester) {}
  ~Link() = default;

  [[nodiscard]] QpType type() const { return qp_.connection.parameters.type; }
  /// The burst's payload could not be read, for a fault or only for now.
  void give_back(const Burst& burst, bool faulty) const {
    if (faulty) {
      requester_.fail_unsent(
          reasons::MemoryUnreachable{KeyUse::request, burst.payload.extents->address});
    }
    // If earlier requests are still out, a failure must wait for them.
    requester_.postpone();
  }

  const Environment& environment_;
  LeasedExecutor& executor_;
  AdapterState& adapter_;
  QpRecord& qp_;
  transport::Requester& requester_;
};

/// Brings one of a connected QP's routes up to date. `why` is set if it leads nowhere.
const Route& refresh(Route& route, const Environment& environment, AdapterState& adapter,
                     const QpRecord& qp, Reason& why);

}  // namespace softhca::link
