// What a fabric's processes share of its link to other machines. All zero is a fabric without one.
#pragma once

#include "base/shared_lock.hpp"
#include "transport/packets.hpp"

namespace softhca::adapter {

/// A packet's IP header, as far as a socket sets or shows it.
struct IpPath {
  Gid source;
  Gid destination;
  std::uint8_t traffic_class = 0;
  std::uint8_t hop_limit = 0;
  /// Of a packet that leaves: where its source address lies.
  std::array<char, 16> interface {};

  bool operator==(const IpPath&) const = default;
};

/// The way from a QP to a QP on another machine.
struct UdpRoute {
  IpPath path;
  transport::Addressing addressing{};
  std::uint8_t adapter = 0;
  PortNumber port = 0;
};

struct Acknowledgement {
  UdpRoute route;
  Psn psn;
  std::uint32_t msn = 0;
};

/// From the kernel, and from no seed: it must be no use to know the fabric's options.
std::uint32_t secret_number();

struct NetworkState {
  /// Before the adapters are made.
  void open();

  bool listening;
  /// Goes into the adapters' GUIDs, by which a connection manager tells its peers apart.
  std::uint32_t host_number;
  /// The kernel has refused to segment.
  std::atomic<bool> single_packets;
  /// A program has made a UD QP, whose receives show the whole IP header.
  std::atomic<bool> has_had_datagram_qp;
  /// The link is asked once to adopt a hop limit. The second is 0 until it has.
  std::atomic<bool> hop_limit_offered;
  std::atomic<std::uint8_t> adopted_hop_limit;

  /// Packets keep their order because there is one reader at a time. Its turn runs out, so that one
  /// that has been stopped holds nobody up.
  alignas(64) std::atomic<Instant> reader_until;

  /// The program whose QPs had the latest traffic, and when. It may read for itself, unless another
  /// one has had traffic lately: no program's connection is to depend on another's running.
  std::atomic<ProcessId> user;
  std::atomic<Instant> used_at;
  std::atomic<Instant> crowded_until;
  /// When the user was last seen polling. Zero once it has asked for an event instead.
  std::atomic<Instant> polled_at;
  /// The fabric's owner leaves the socket to the user, and only looks now and then.
  std::atomic<bool> owner_aside;
  /// The user asks it to, but not before `owner_stays_until`.
  std::atomic<bool> owner_invited;
  std::atomic<Instant> owner_stays_until;

  /// The latest acknowledgement of QPs, by their number; for the reader. A program may end as soon
  /// as it has its last message, and its peer would ask in vain if this one was lost.
  struct Given {
    /// Zero if there is none.
    std::atomic<Instant> at;
    Acknowledgement acknowledgement;
  };
  std::array<Given, 256> latest;

  Given& latest_of(Qpn qp) { return latest[raw(qp) % latest.size()]; }
  /// The number's next connection may use the same PSNs, and its packets are no duplicates.
  void forget_latest(Qpn qp) {
    Given& given = latest_of(qp);
    if (given.acknowledgement.route.addressing.source_qp == qp) given.at.store({});
  }
};

}  // namespace softhca::adapter
