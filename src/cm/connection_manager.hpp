// The InfiniBand connection manager of all ports: datagrams and the time go in; datagrams,
// events and the next deadline come out.
#pragma once

#include <map>
#include <random>
#include <set>
#include <tuple>
#include <unordered_map>

#include "base/device_set.hpp"
#include "cm/connection.hpp"

namespace softhca::cm {

/// A peer's REQ, or with the type UD its SIDR_REQ.
struct CmRequest {
  /// From our side.
  wire::PathRecord path;
  ConnectionOffer offer;
};

struct CmEvent {
  enum class Kind : std::uint8_t {
    replied,
    established,
    rejected,
    /// The peer never answered; or it has given up on a request that we never acknowledged.
    timed_out,
    disconnected,
    disconnect_timed_out,
    time_wait_over,
    sidr_replied,
  };

  Kind kind{};
  /// The reason of a REJ, or the status of a SIDR_REP.
  std::uint16_t code = 0;
  ConnectionOffer offer;
};

/// Either call may release the connection.
class CmConsumer {
 public:
  virtual ~CmConsumer() = default;
  /// Give the connection an owner or release it, now or later.
  virtual void requested(Connection& connection, const CmRequest& request) = 0;
  virtual void changed(Connection& connection, const CmEvent& event) = 0;
};

class ConnectionManager {
 public:
  ConnectionManager(Network& network, CmConsumer& consumer, std::uint64_t seed);

  /// Sends a REQ, or for the type UD a SIDR_REQ, for the path's service.
  Result<Connection*> connect(std::uint32_t owner, PortId port, const wire::PathRecord& path,
                              QpType type, const ConnectionOffer& offer);
  /// The consumer has taken up a request, and may need a while to answer it.
  void acknowledge(Connection& connection);
  /// Answers a request with a REP or a SIDR_REP.
  Result<> accept(Connection& connection, const ConnectionOffer& offer);
  /// Answers a REP with an RTU.
  Result<> confirm(Connection& connection);
  Result<> reject(Connection& connection, wire::RejectReason reason, ByteView private_data = {});
  /// Data has arrived, so the RTU need not.
  Result<> establish(Connection& connection);
  /// Sends the DREQ or the DREP that is due, if one is.
  void disconnect(Connection& connection);
  /// Tells the peer what it must know, in any state. The reference is void afterwards.
  void release(Connection& connection);
  /// Drops those of these adapters that have no owner, without a word to their peers.
  void forget_unowned(const DeviceSet& adapters);

  /// A request that has no owner yet. Null if it has ended.
  Connection* unowned_request(wire::CommId id);

  /// `back` leads to the sender.
  void receive(const MadRoute& back, const wire::Mad& mad);
  /// Does what is due, and returns the next deadline.
  Instant step(Instant now);
  [[nodiscard]] Instant next_deadline() const {
    return deadlines_.empty() ? never : deadlines_.begin()->first;
  }

  [[nodiscard]] std::size_t size() const { return connections_.size(); }

 private:
  /// Where a received message came from.
  struct Arrival {
    const MadRoute& back;
    std::uint64_t transaction;
    std::uint32_t vendor_options;
  };
  /// A peer's GUID and QP, and whether we are passive. The two roles count apart, because a client
  /// and a server that make their QP numbers up share one adapter here.
  using QpKey = std::tuple<Guid, Qpn, bool>;
  using SidrKey = std::tuple<Gid, Lid, wire::CommId>;

  // connection_manager.cpp
  Connection& create(const MadRoute& route, QpType type);
  void erase(Connection& connection);
  void send(const Connection& connection, const wire::CmBody& body);
  void send_until_answered(Connection& connection, const wire::CmMessage& message);
  void send_dreq(Connection& connection);
  void send_sidr_rep(Connection& connection, wire::SidrStatus status, const ConnectionOffer& offer);
  void set_deadline(Connection& connection, Instant deadline);
  void enter(Connection& connection, CmState state);
  void forget_peer_qp(const Connection& connection);
  void forget_peer(const Connection& connection);
  void report(Connection& connection, const CmEvent& event);
  void expire(Connection& connection, Instant now);
  [[nodiscard]] std::uint64_t new_transaction(const Connection& connection);
  static SidrKey sidr_key(const MadRoute& back, wire::CommId request);

  // receive.cpp
  // Of the connections with the arrival's sender.
  Connection* find(const Arrival& arrival, wire::CommId local, wire::CommId remote);
  Connection* find_by_peer(const Arrival& arrival, Guid guid, wire::CommId remote);
  void answer(const Arrival& arrival, const wire::CmBody& body);
  bool end_stale_connection(const Arrival& arrival, const QpKey& peer);
  [[nodiscard]] bool comes_from(const Arrival& arrival, const Gid& peer) const;
  [[nodiscard]] bool comes_from_peer(const Arrival& arrival, const Connection& connection) const;
  void remember_peer(const Connection& connection);
  void await_consumer(Connection& connection, Duration patience, const CmRequest& request);
  void handle_repeated(const Arrival& arrival, Connection& connection, const wire::Req& req);
  void handle(const Arrival& arrival, const wire::Req& req);
  void handle(const Arrival& arrival, const wire::Mra& mra);
  void handle(const Arrival& arrival, const wire::Rej& rej);
  void handle(const Arrival& arrival, const wire::Rep& rep);
  void handle(const Arrival& arrival, const wire::Rtu& rtu);
  void handle(const Arrival& arrival, const wire::Dreq& dreq);
  void handle(const Arrival& arrival, const wire::Drep& drep);
  void handle(const Arrival& arrival, const wire::SidrReq& req);
  void handle(const Arrival& arrival, const wire::SidrRep& rep);

  /// Linux's values: 4.3 s for an answer, 15 retries, and 69 s after an MRA.
  static constexpr std::uint8_t response_timeout = 20;
  static constexpr std::uint8_t max_retries = 15;
  static constexpr std::uint8_t service_timeout = 24;

  Network& network_;
  CmConsumer& consumer_;
  std::mt19937_64 random_;
  std::uint32_t last_id_;
  std::uint32_t last_transaction_ = 0;
  std::unordered_map<wire::CommId, Connection> connections_;
  /// These find repeated requests, and connections whose peer has forgotten them.
  std::map<std::pair<Guid, wire::CommId>, wire::CommId> by_peer_id_;
  std::map<QpKey, wire::CommId> by_peer_qp_;
  std::map<SidrKey, wire::CommId> by_sidr_request_;
  std::set<std::pair<Instant, wire::CommId>> deadlines_;
};

}  // namespace softhca::cm
