// The sending side of the link to other machines: a requester's bursts leave as packets, as far as
// its window lets them. wire_inbox.hpp brings the answers.
#pragma once

#include "engine/counting.hpp"
#include "engine/queues.hpp"

namespace softhca::engine {

class Outbox;

/// Brings a route of a connected QP up to date, if its peer is on another machine. False if not.
bool leads_abroad(const Engine& engine, AdapterState& adapter, const QpRecord& qp,
                  adapter::Route& route);

// These are for the holder of the QP's sending lock.

/// A program may reply to a message before its reader has sent the acknowledgement. The peer counts
/// on having its completions in the other order.
void acknowledge_first(Outbox& outbox, QpRecord& qp, const adapter::Course& course);
/// The QP has sent a request.
void note_speech(const Engine& engine, QpRecord& qp, Instant now);
/// What cannot be sent is reported as the QP's.
void flush_for(const Engine& engine, Outbox& outbox, AdapterState& adapter, QpRecord& qp);

class WireLink {
 public:
  WireLink(const Engine& engine, memory::Executor& executor, AdapterState& adapter, QpRecord& qp,
           transport::Requester& requester)
      : engine_(engine), executor_(executor), adapter_(adapter), qp_(qp), requester_(requester) {}

  /// Sends all that a connected QP may send now. Returns when to call it again at the latest.
  Instant run();
  /// Takes the requester's datagram in hand, if it is for another machine. False if not.
  bool carry_datagram(const transport::Burst& burst);

 private:
  void send_reliably(Outbox& outbox, Instant now);
  void send_unreliably(Outbox& outbox, Instant now);
  bool send(Outbox& outbox, const adapter::Course& course, const adapter::Route& route,
            const transport::Burst& burst, Instant now);
  void finish(Outbox& outbox);
  Instant continue_response(Outbox& outbox, Instant now);

  const Engine& engine_;
  memory::Executor& executor_;
  AdapterState& adapter_;
  QpRecord& qp_;
  transport::Requester& requester_;
  bool has_sent_ = false;
};

}  // namespace softhca::engine
