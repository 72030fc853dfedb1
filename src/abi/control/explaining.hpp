// The bodies of `explain` and `inspect`: what a program tells the daemon of its troubles, and what
// the command line asks about them.
#pragma once

#include <array>

#include "abi/control/protocol.hpp"
#include "base/process_table.hpp"

namespace softhca::control {

/// Set and not empty: explanations go to the log only.
inline constexpr const char* quiet_variable = "SOFTHCA_QUIET";

/// The start of `explain`. The reply is the text that the caller has to write to its stderr.
struct ExplainHeader {
  enum class Topic : std::uint32_t {
    introduction,      ///< Then an Introduction. Descriptors: see there.
    incident,          ///< Then an engine::Incident.
    message,           ///< Then a MessageHeader, and the text.
    finding,           ///< Then a FindingHeader, and the text.
    failed_verb,       ///< Then a FailedCommand, and the bytes that were written.
    failed_cm_call,    ///< The same.
    cm_event,          ///< Then the rdma_ucm_event_resp of a failure.
    refused_call,      ///< Then a RefusedCall.
    error_completion,  ///< Then an ErrorCompletion.
  };

  ProcessId process{};
  Topic topic{};
};

/// A thread that is blocked in one of the fabric's descriptors. The daemon reads these for
/// `status`.
struct Wait {
  enum class Kind : std::uint32_t { none, completion_event, asynchronous_event, cm_event };

  /// Whether a thread has this slot.
  std::uint32_t taken;
  Kind kind;
  std::uint32_t adapter;
  std::uint32_t channel;
};
using WaitTable = std::array<Wait, 64>;

/// With it come the program's stderr and then its run's log, each if it has one.
struct Introduction {
  /// The address of its WaitTable.
  std::uint64_t waits = 0;
  /// See recording.hpp.
  std::uint64_t run = 0;
  std::uint8_t has_run_log = 0;
  std::uint8_t traced = 0;
  std::uint8_t quiet = 0;
};

/// A report of strict mode. Its text has a headline and details, one a line. A line that starts
/// with a tab is a frame of a backtrace: an address, a function and a path, with tabs between.
struct FindingHeader {
  /// A Check.
  std::uint8_t check = 0;
  /// Otherwise it is a warning.
  std::uint8_t fails = 0;
};

struct MessageHeader {
  ProcessId reader{};
  /// An engine::Tone.
  std::uint32_t tone = 0;
};

struct FailedCommand {
  /// A SystemError stands for whatever the daemon has just refused.
  Reason reason;
  std::uint32_t adapter = 0;
};

/// A call that libibverbs or the provider has refused without a command.
struct RefusedCall {
  enum class Verb : std::uint32_t {
    post_send,
    post_recv,
    post_srq_recv,
    wr_complete,
    create_qp,
    create_cq,
    resize_cq,
    create_srq,
    create_ah,
    destroy_comp_channel,
  };

  Verb verb{};
  /// As the provider returned it, which may be negative or 0.
  std::int32_t error = 0;
  std::uint32_t adapter = 0;
  /// The QP's or the SRQ's number, or the channel's id.
  std::uint32_t object = 0;
  /// As asked for by a creation, or as granted to the queue of a post.
  QpCapacity capacity;

  // Of a creation.
  std::uint32_t qp_type = 0;
  std::int32_t entries = 0;
  /// What it asks of the extended interface: a comp_mask, or wc_flags.
  std::uint64_t extensions = 0;
  Address address;

  // Of the request that was refused.
  std::uint64_t id = 0;
  std::uint32_t opcode = 0;
  std::int32_t segments = 0;
  std::uint64_t length = 0;
  std::uint64_t remote_address = 0;
  bool inlined = false;
};

struct ErrorCompletion {
  std::uint32_t adapter = 0;
  std::uint32_t qp = 0;
  std::uint32_t status = 0;
  std::uint64_t id = 0;
};

/// The body of `inspect`. The reply has a DaemonIdentity, and the descriptor of a file.
struct Inspection {
  enum class Subject : std::uint32_t {
    log,       ///< One JSON object a line.
    traffic,   ///< TrafficRows.
    run_logs,  ///< The seed, as text. The daemon first brings the logs of all runs up to date.
  };

  Subject subject{};
  /// Leaves out the log's entries up to this sequence number.
  std::uint64_t after = 0;
};

/// The running totals of a port, or of a program's QP.
struct TrafficRow {
  std::array<char, 48> device{};
  std::uint32_t port = 0;
  /// 0 for a port.
  std::uint32_t qp = 0;
  std::int32_t pid = 0;
  std::array<char, 16> process{};
  /// A link layer or a QP type, and a state.
  std::array<char, 8> kind{}, state{};
  std::uint64_t sent_bytes = 0, sent_packets = 0, received_bytes = 0, received_packets = 0;
  std::uint64_t errors = 0, retries = 0;
};

}  // namespace softhca::control
