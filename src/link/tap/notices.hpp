// What a tap leaves for the fabric's owner, which has the timers and the capture file.
#pragma once

#include "fabric/tap_state.hpp"
#include "queues/environment.hpp"

namespace softhca::link {

using NoticeKind = fabric::NoticeLabel::Kind;

/// Then a frame.
struct Record {
  fabric::Place place;
  bool inbound = false;
  /// The faults that have struck it.
  FaultId lost{}, corrupted{}, duplicated{}, held{};
  Duration hold{};
};

struct Strike {
  FaultId fault;
  queues::QpName qp;
  PortNumber port;
};

struct StruckPacket {
  FaultId fault;
  ProcessId process;
  std::uint32_t qp;
  fabric::OpcodeClass opcode;
  /// How many PSNs lie between it and the first of its flow.
  std::uint32_t place;
};

/// False if there is no room.
bool post_notice(const queues::Environment& environment, const fabric::NoticeLabel& label,
                 ByteView header, ByteView bytes = {});

/// Leaves the packet, if it has to wait, and its duplicate, if it has one. Without room they are
/// lost, like any packet that meets a full queue.
void hold_up(const queues::Environment& environment, NoticeKind kind, fabric::Stream stream,
             bool is_answer, const fabric::Fate& fate, Instant now, ByteView header,
             ByteView bytes);

/// Leaves a frame for the capture file, with a note of what `fate` holds for it.
void record_frame(const queues::Environment& environment, const fabric::Occasion& occasion,
                  const fabric::Fate& fate, Instant now, ByteView frame);

/// Leaves a notice for each fault that has struck, if the packet's process is traced.
void trace_fate(const queues::Environment& environment, const fabric::Occasion& occasion,
                const fabric::Fate& fate, Instant now);

/// Flips one bit after the BTH, so that a dissector still knows the packet.
void flip_bit(std::span<std::byte> packet, Chance& chance);

}  // namespace softhca::link
