// What an executor reports when work goes wrong. The fabric's owner puts it into words.
#pragma once

#include <cstdint>

#include "softhca/reason.hpp"

namespace softhca::engine {

/// Who gets to read a message.
enum class Tone : std::uint8_t {
  /// Only the fabric's log.
  note,
  /// Also the program's standard error, unless it runs with --quiet.
  explanation,
  /// Also with --quiet.
  finding,
};

/// A send request, as much of it as its queue entry or its packets show.
struct RequestFacts {
  Opcode opcode{};
  std::uint64_t length = 0;
  /// Means something only to models whose entries carry the wr_id.
  std::uint64_t id = 0;
  RemoteAddress remote_address{};
  Rkey rkey{};
  /// Of a datagram.
  Qpn destination{};
  Address address;
};

/// A QP of the fabric, by its adapter's index and its identity there. Identity 0 is none.
struct QpName {
  std::uint32_t adapter = 0;
  std::uint32_t identity = 0;

  auto operator<=>(const QpName&) const = default;
};

/// Plain bytes: it travels from a program to the daemon.
struct Incident {
  enum class Kind : std::uint8_t {
    /// These two come just before the completion is written.
    request_failed,
    request_flushed,
    /// A request lies in the queue of a QP that is not yet in RTS.
    posted_early,
    /// The QP's responder has refused a packet, and put the QP into the error state.
    responder_failed,
    /// A packet is lost, and no timer will notice. `qp` sent it, unless it came from outside.
    dropped,
    /// An SRD request has been waiting for long, and goes on.
    stalled,
    overrun,
    /// The reason is a StaleKey.
    stale_key,
  };

  Kind kind{};
  QpName qp;
  Reason reason;
  /// Of the completion that follows, if one does.
  Status status = Status::success;
  RequestFacts request;
  /// The QP that a dropped packet was for, if the packet got as far as its port.
  QpName recipient;
  /// The CQ that has overrun, on the adapter of `qp`.
  std::uint32_t cq = 0;
  /// How many of its kind it stands for.
  std::uint32_t count = 1;
};

}  // namespace softhca::engine
