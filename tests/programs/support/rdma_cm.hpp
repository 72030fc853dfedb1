// Owners of librdmacm's objects, and the usual steps with them.
#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <rdma/rdma_cma.h>

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

namespace cm {

inline void require(bool done, const char* step) {
  if (!done) throw std::runtime_error(std::string(step) + ": " + std::strerror(errno));
}

/// 0, or the errno of a call that returned -1.
inline int error_of(int result) { return result == 0 ? 0 : errno; }

struct Address {
  Address() = default;
  explicit Address(const std::string& text, std::uint16_t port = 0) {
    auto* v4 = reinterpret_cast<sockaddr_in*>(&storage);
    auto* v6 = reinterpret_cast<sockaddr_in6*>(&storage);
    const bool ipv6 = text.find(':') != std::string::npos;
    storage.ss_family = ipv6 ? AF_INET6 : AF_INET;
    v4->sin_port = htons(port);
    void* bytes = ipv6 ? static_cast<void*>(&v6->sin6_addr) : &v4->sin_addr;
    require(inet_pton(storage.ss_family, text.c_str(), bytes) == 1, "inet_pton");
  }
  [[nodiscard]] sockaddr* get() const { return reinterpret_cast<sockaddr*>(&storage); }

  mutable sockaddr_storage storage{};
};

inline std::string text_of(const sockaddr* address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const void* bytes = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  if (address->sa_family == AF_INET6) {
    bytes = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  }
  inet_ntop(address->sa_family, bytes, text.data(), text.size());
  return text.data();
}

struct DestroyId {
  void operator()(rdma_cm_id* id) const {
    if (id->qp != nullptr) rdma_destroy_qp(id);
    rdma_destroy_id(id);
  }
};
using Id = std::unique_ptr<rdma_cm_id, DestroyId>;

inline std::uint16_t port_of(const Id& id) { return ntohs(rdma_get_src_port(id.get())); }

/// A copy of an event that has been acknowledged.
struct Event : rdma_cm_event {
  std::string data;
};

/// As the peer gets private data: filled up with zeros.
inline std::string padded(std::string data, std::size_t size) {
  data.resize(size);
  return data;
}

inline rdma_conn_param carrying(const std::string& data) {
  return {.private_data = data.data(),
          .private_data_len = static_cast<std::uint8_t>(data.size()),
          .responder_resources = 1,
          .initiator_depth = 1,
          .retry_count = 7,
          .rnr_retry_count = 7};
}

inline void add_qp(const Id& id) {
  ibv_qp_init_attr attributes{.cap = {4, 4, 1, 1, 0}, .qp_type = id->qp_type, .sq_sig_all = 1};
  require(rdma_create_qp(id.get(), nullptr, &attributes) == 0, "rdma_create_qp");
}

inline int connect(const Id& id, const std::string& data = "") {
  rdma_conn_param parameters = carrying(data);
  return error_of(rdma_connect(id.get(), &parameters));
}

inline int accept(const Id& id, const std::string& data = "") {
  rdma_conn_param parameters = carrying(data);
  return error_of(rdma_accept(id.get(), &parameters));
}

inline int bind_to(const Id& id, const Address& address) {
  return error_of(rdma_bind_addr(id.get(), address.get()));
}

template <class Value>
int set_option(const Id& id, int name, Value value) {
  return error_of(rdma_set_option(id.get(), RDMA_OPTION_ID, name, &value, sizeof value));
}

class Channel {
 public:
  /// Shorter than the connection manager's first retry, so that no test passes by one.
  static constexpr int patience_ms = 4000;

  Channel() { require(channel_ != nullptr, "rdma_create_event_channel"); }

  [[nodiscard]] rdma_event_channel* get() const { return channel_.get(); }
  [[nodiscard]] bool readable(int timeout_ms = 0) const {
    pollfd watched{.fd = channel_->fd, .events = POLLIN};
    return poll(&watched, 1, timeout_ms) == 1;
  }

  Event expect(rdma_cm_event_type type, int status = 0) const {
    require(readable(patience_ms), rdma_event_str(type));
    rdma_cm_event* event = nullptr;
    require(rdma_get_cm_event(get(), &event) == 0, "rdma_get_cm_event");
    Event copy{*event, {}};
    if (const auto* data = static_cast<const char*>(event->param.conn.private_data)) {
      copy.data.assign(data, event->param.conn.private_data_len);
    }
    rdma_ack_cm_event(event);
    if (copy.event != type) {
      throw std::runtime_error(std::string(rdma_event_str(copy.event)) + " with status " +
                               std::to_string(copy.status) + ", not " + rdma_event_str(type));
    }
    EXPECT_EQ(copy.status, status) << rdma_event_str(type);
    return copy;
  }

  [[nodiscard]] Id create(rdma_port_space space = RDMA_PS_TCP) const {
    rdma_cm_id* id = nullptr;
    require(rdma_create_id(get(), &id, nullptr, space) == 0, "rdma_create_id");
    return Id(id);
  }

  [[nodiscard]] Id listen(const Address& address = Address("0.0.0.0"),
                          rdma_port_space space = RDMA_PS_TCP, int backlog = 0) const {
    Id id = create(space);
    require(bind_to(id, address) == 0, "rdma_bind_addr");
    require(rdma_listen(id.get(), backlog) == 0, "rdma_listen");
    return id;
  }

  void resolve_address(const Id& id, const Address& to) const {
    require(rdma_resolve_addr(id.get(), nullptr, to.get(), 2000) == 0, "rdma_resolve_addr");
    expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  }

  /// Makes the id ready to connect.
  [[nodiscard]] Id route(Id id, const Address& to) const {
    resolve_address(id, to);
    require(rdma_resolve_route(id.get(), 2000) == 0, "rdma_resolve_route");
    expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
    add_qp(id);
    return id;
  }

  /// A new id that has sent its request.
  [[nodiscard]] Id dial(const Address& to, rdma_port_space space = RDMA_PS_TCP,
                        const std::string& data = "") const {
    Id id = route(create(space), to);
    require(connect(id, data) == 0, "rdma_connect");
    return id;
  }

  /// The next request's id, with a QP.
  [[nodiscard]] Id take_request() const {
    Id id(expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
    add_qp(id);
    return id;
  }

 private:
  std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> channel_{
      rdma_create_event_channel(), rdma_destroy_event_channel};
};

/// A server's and a client's channel.
class TwoChannels : public testing::Test {
 protected:
  /// Accepts the one request that is under way, and returns the server's id.
  Id establish() {
    Id accepted = server.take_request();
    require(accept(accepted) == 0, "rdma_accept");
    client.expect(RDMA_CM_EVENT_ESTABLISHED);
    server.expect(RDMA_CM_EVENT_ESTABLISHED);
    return accepted;
  }

  Channel server;
  Channel client;
};

inline Address loopback(const Id& listener) { return Address("127.0.0.1", port_of(listener)); }

}  // namespace cm
