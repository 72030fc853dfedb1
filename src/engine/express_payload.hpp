// Checking and copying a payload on the express path. Each function is false if a check has failed.
#pragma once

#include "engine/queues.hpp"

namespace softhca::engine::express {

/// The sending end. The caller holds the QP's sending lock, and its peer's receiving lock.
struct Sender {
  Lane& lane;
  memory::Lease& lease;

  [[nodiscard]] const Engine& engine() const { return *lane.engine; }
  [[nodiscard]] AdapterState& adapter() const { return *lane.here; }
  [[nodiscard]] QpRecord& qp() const { return *lane.qp; }
  [[nodiscard]] ReceiveSide peers_queue() const {
    return {engine(), lease, *lane.there, *lane.peer};
  }
};

/// Where a payload goes: into the peer's memory by rkey, or into a receive.
struct Target {
  memory::Segment bytes;
  memory::Domain domain;
  bool by_rkey;
};

// These go by the key tables, and the first two fill the lane's caches.
bool may_send(Sender sender, memory::Segment data);
bool copy_by_key_tables(Sender sender, memory::Segment data, bool inlined, const Target& target);
bool copy_from_rkey(Sender sender, memory::Segment remote, memory::Segment local);

inline memory::Segment remote_bytes_of(const transport::PlainRequest& request) {
  return {raw(request.remote_address), request.data.length, Lkey{raw(request.rkey)}};
}

inline bool copy_to_rkey(const Sender& sender, const transport::PlainRequest& request) {
  const Lane& lane = sender.lane;
  const memory::Segment target = remote_bytes_of(request);
  return (lane.peer_takes_writes &&
          copy_by_key_tables(sender, request.data, request.inlined,
                             {target, lane.peer->connection.parameters.domain, true}));
}

inline bool copy_to_receive(const Sender& sender, const transport::PlainRequest& request,
                            const transport::ReceiveRequest& receive) {
  const memory::Segment& first = receive.segments.entries[0];
  if (receive.segments.count == 0 || request.data.length > first.length) [[unlikely]] {
    return false;
  }
  const memory::Segment target{first.address, request.data.length, first.key};
  return copy_by_key_tables(sender, request.data, request.inlined, {target, receive.domain, false});
}

}  // namespace softhca::engine::express
