// Those who send and receive MADs by registration, as with Linux's MAD layer: which of them a MAD
// is for, whose request a response answers, and when a request has timed out.
#pragma once

#include <bitset>
#include <set>

#include "subnet/rmpp.hpp"

namespace softhca::subnet {

/// Also the upper half of its requests' transaction ids.
enum class ClientId : std::uint32_t {};

struct Registration {
  /// An adapter's.
  PortAddress port;
  bool on_qp0 = false;
  // Which requests it serves. A client that only asks needs none of these four.
  wire::MadClass management_class{};
  std::uint8_t class_version = 0;
  std::uint32_t oui = 0;
  std::bitset<128> methods;
  /// It sends and gets RMPP messages whole. Otherwise it sees each segment.
  bool whole_messages = false;
};

/// When to give a request up. Without a timeout, no response is expected.
struct RetryPolicy {
  Duration timeout{};
  std::uint32_t retries = 0;
};

struct Delivery {
  MadAddress mad_address;
  Bytes message;
  /// Then the address and the message are the client's own request.
  bool timed_out = false;
};

class Clients {
 public:
  /// It must not remove a client.
  using Listener = std::function<void(Delivery)>;
  static constexpr std::size_t max_requests = 1U << 16;

  Clients(fabric::Subnet& subnet, MadForwarder& forwarder, Rmpp& rmpp)
      : subnet_(subnet), forwarder_(forwarder), rmpp_(rmpp) {}

  Result<ClientId> add(const Registration& registration, Listener listener);
  void remove(ClientId id);
  /// `message` has at least the common header and an RMPP header's worth. Its port is the client's.
  Result<> send(ClientId id, MadAddress mad_address, Bytes message, RetryPolicy retry_policy,
                Instant now);

  /// False if it is nobody's.
  bool deliver(const MadAddress& back, const wire::Mad& mad, Instant now);
  /// Returns the next deadline.
  Instant step(Instant now);

 private:
  struct Client {
    Registration registration;
    Listener listener;
  };
  /// Its client, its transaction id and its class.
  using RequestKey = std::tuple<ClientId, std::uint64_t, wire::MadClass>;
  struct Request {
    MadAddress mad_address;
    Bytes message;
    RetryPolicy retry_policy;
    Instant deadline;
  };
  using Requests = std::map<RequestKey, Request>;

  [[nodiscard]] Result<> check(const Registration& wanted) const;
  [[nodiscard]] std::optional<ClientId> addressee_of(const MadAddress& back,
                                                     const wire::Mad& mad) const;
  Result<> transmit(ClientId id, const MadAddress& mad_address, const Bytes& message, Instant now);
  Request take(Requests::iterator request);

  fabric::Subnet& subnet_;
  MadForwarder& forwarder_;
  Rmpp& rmpp_;
  std::map<ClientId, Client> clients_;
  Requests requests_;
  std::size_t request_bytes_ = 0;
  std::set<std::pair<Instant, RequestKey>> deadlines_;
  std::uint32_t last_id_ = 0;
};

}  // namespace softhca::subnet
