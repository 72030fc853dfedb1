// What begins each kind of parcel that executors leave for the fabric's owner. The packet's bytes
// follow.
#pragma once

#include "engine/engine.hpp"
#include "fabric/tap_state.hpp"

namespace softhca::engine {

using ParcelKind = fabric::ParcelLabel::Kind;

/// Then a frame.
struct Record {
  fabric::Place place;
  bool inbound = false;
  /// The faults that have struck it.
  FaultId lost{}, corrupted{}, duplicated{}, held{};
  Duration hold{};
};

/// Then the payload. An unreliable QP may be gone when its packet arrives, so all that the link
/// needs of it comes along.
struct HeldRequest {
  QpName sender;
  transport::Parameters parameters;
  Path path;
  Qpn destination;
  transport::Burst burst;
  transport::DatagramTarget target;
};

/// Then the payload.
struct HeldAnswer {
  QpName requester;
  transport::Answer answer;
  adapter::Route back;
  Qpn addressee;
  /// The link has cut the response short after this packet.
  bool cut_short;
};

struct Strike {
  FaultId fault;
  QpName qp;
  PortNumber port;
};

/// False if there is no room.
bool post_parcel(const Engine& engine, ParcelKind kind, Instant when, ByteView header,
                 ByteView bytes = {});

/// Leaves a frame for the capture file, with a note of what `fate` holds for it.
void record_frame(const Engine& engine, const fabric::Occasion& occasion, const fabric::Fate& fate,
                  Instant now, ByteView frame);

/// Flips one bit after the BTH, so that a dissector still knows the packet.
void flip_bit(std::span<std::byte> packet, Chance& chance);

inline fabric::Place place_of(const AdapterState& adapter, PortNumber port) {
  return {adapter.index, port};
}

}  // namespace softhca::engine
