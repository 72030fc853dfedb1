// The RDMA connection manager: socket-like ids over the InfiniBand connection manager.
#pragma once

#include "cm/connection_manager.hpp"
#include "cm/rdma_cm/host_tables.hpp"
#include "cm/rdma_cm/multicast_groups.hpp"
#include "mad/handle_pool.hpp"

namespace softhca::cm {

/// Hears events, often before the call that causes them returns. It must not call back.
class IdObserver {
 public:
  virtual ~IdObserver() = default;
  virtual void on_event(Id& id, const IdEvent& event) = 0;
  /// `request` is a new id, which the observer must destroy some day.
  virtual void on_request(Id& listener, Id& request, const IdEvent& event) = 0;
};

class RdmaCm : private CmConsumer {
 public:
  static constexpr std::uint32_t max_ids = 1 << 18;
  static constexpr std::uint32_t max_joins = 1 << 18;
  static constexpr std::uint32_t max_backlog = 1024;
  /// Requests that wait for room in one listener's backlog. Any more are turned down.
  static constexpr std::size_t max_waiting = 1 << 15;
  /// How long a request waits for a listener to appear. Hardware takes milliseconds to resolve a
  /// route and make a QP, so a server that is a little late is still in time there.
  static constexpr Duration listener_grace = std::chrono::milliseconds(20);
  /// The same where a server is in sight: the port is bound, or it has connections from before.
  static constexpr Duration server_grace = std::chrono::seconds(1);
  /// Any more are turned down at once.
  static constexpr std::size_t max_early = 4096;

  struct Join {
    JoinHandle handle;
    /// None while the subnet administrator is being asked.
    std::optional<IdEvent> event;
  };

  RdmaCm(Network& network, HostTables& host, IdObserver& observer, std::uint64_t seed);

  /// Only the IB space lets the caller choose the type. The id is on the host of its `devices`.
  Result<Id*> create(PortSpace space, QpType type, const DeviceSet& devices = {});
  void destroy(Id& id);
  /// Ends all that the ids on this adapter do, and tells them. It can still send meanwhile.
  void remove_adapter(std::uint32_t index);
  /// After a crash, once the host's ids have gone: no peer must hear of them after the next boot.
  void forget_connections(const HostTables& host) { manager_.forget_unowned(host.devices); }

  Result<> set_reuse_address(Id& id, bool reuse);
  Result<> set_family_only(Id& id, bool only);
  Result<> set_ack_timeout(Id& id, std::uint8_t timeout);

  Result<> bind(Id& id, const Endpoint& source);
  /// `source` may have no family. It counts only if the id is not bound yet.
  Result<> resolve_address(Id& id, const Endpoint& source, const Endpoint& destination);
  Result<> resolve_route(Id& id);
  /// In place of `resolve_route`.
  Result<> set_path(Id& id, const wire::PathRecord& path);
  Result<Join> join(Id& id, const Endpoint& group, Membership kind);
  void leave(Id& id, JoinHandle join);

  /// A backlog of 0 means the largest.
  Result<> listen(Id& id, std::uint32_t backlog);
  /// The listener's owner has taken a request, which frees a place in the backlog.
  void request_taken(Id& listener);
  Result<> connect(Id& id, ConnectionOffer offer);
  /// A failure also rejects the peer.
  Result<> accept(Id& id, ConnectionOffer offer);
  /// The active side's answer to a connect response.
  Result<> confirm(Id& id);
  Result<> reject(Id& id, wire::RejectReason reason, ByteView private_data);
  Result<> notify_established(Id& id);
  Result<> disconnect(Id& id);
  /// The attributes that take the id's QP to `state`.
  Result<QpChange> qp_change(Id& id, QpState state);

  void receive(const MadRoute& back, const wire::Mad& mad) { manager_.receive(back, mad); }
  Instant step(Instant now);
  [[nodiscard]] Instant next_deadline() const {
    return std::min(manager_.next_deadline(), early_.empty() ? never : early_.begin()->first);
  }

  [[nodiscard]] const std::unordered_map<IdHandle, Id>& ids() const { return ids_; }
  /// The first.
  [[nodiscard]] const HostTables& host() const { return host_; }
  [[nodiscard]] std::size_t connection_count() const { return manager_.size(); }

 private:
  /// A request that has found no listener yet.
  struct Early {
    wire::CommId connection;
    CmRequest request;
  };

  /// Ends its requests, its connection and its memberships, and gives its port back.
  void stop(Id& id);
  Result<> bind(Id& id, const Endpoint& source, const Endpoint& destination);
  /// Whether that has changed the GID of its destination.
  bool aim_at_listener(Id& id) const;
  void hand_to_listeners_port(Connection& connection, const wire::PathRecord& path) const;
  static Qkey qkey_of(const Id& id);

  /// The one that a request has come to.
  [[nodiscard]] HostTables& host_of(const Connection& connection) const {
    return host_.owner_of(connection.route.adapter);
  }
  void requested(Connection& connection, const CmRequest& request) override;
  void changed(Connection& connection, const CmEvent& event) override;
  /// False if nobody listens, and the request is as it was.
  bool offer_to_listeners(Connection& connection, const CmRequest& request);
  void offer_early_requests(std::uint64_t service);
  void turn_down(Connection& connection, wire::RejectReason reason);
  [[nodiscard]] bool serves(const Id& listener, const Connection& connection,
                            const std::optional<wire::IpCmHeader>& header,
                            const wire::PathRecord& path) const;
  void admit(Id& listener, Connection& connection, const CmRequest& request,
             const std::optional<wire::IpCmHeader>& header);
  void announce_waiting(Id& listener);
  IdEvent datagram_reply(Id& id, const Connection& connection, const CmEvent& event);

  Network& network_;
  /// The first, which leads to the others.
  HostTables& host_;
  IdObserver& observer_;
  ConnectionManager manager_;
  MulticastGroups groups_{network_};
  mad::HandlePool id_numbers_{max_ids};
  mad::HandlePool join_numbers_{max_joins};
  std::unordered_map<IdHandle, Id> ids_;
  /// By the time when they are turned down.
  std::multimap<Instant, Early> early_;
};

}  // namespace softhca::cm
