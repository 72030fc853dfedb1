// One port of an open device, with a protection domain: its limits, address, events and counters.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "programs/support/owned.hpp"

namespace programs {

using Bytes = std::span<std::uint8_t>;

constexpr unsigned full_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                 IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

enum class Link { infiniband, roce };

struct Port {
  std::string device;
  std::uint8_t number = 1;
};

/// The fabric's ports of one link layer, in the order of the device list.
std::vector<Port> ports_of(Link link);
inline bool has_roce() { return !ports_of(Link::roce).empty(); }
/// The first port of the first device.
Port any_port();

Owned<ibv_context> open_device(const std::string& name);

struct PortAddress {
  std::uint16_t lid = 0;
  ibv_gid gid{};
};

class Device {
 public:
  explicit Device(const Port& where = any_port());

  ibv_context* context() const { return context_.get(); }
  ibv_pd* pd() const { return pd_.get(); }
  Link link() const;
  ibv_port_attr query_port() const;
  std::size_t mtu_bytes() const { return std::size_t{128} << query_port().active_mtu; }
  /// Verbs has no flag for most types, so this tries to make a QP of an RC, UC or UD type.
  bool offers(ibv_qp_type type) const;

  PortAddress address() const;
  /// By LID on InfiniBand, unless `global`; by GID on RoCE.
  ibv_ah_attr path_to(const PortAddress& peer, bool global = false) const;

  Owned<ibv_mr> register_memory(Bytes bytes, unsigned access = full_access) const;
  Owned<ibv_cq> create_cq(int entries = 256, ibv_comp_channel* channel = nullptr) const;
  Owned<ibv_srq> create_srq(std::uint32_t requests = 64, std::uint32_t segments = 1) const;
  Owned<ibv_ah> create_ah(ibv_ah_attr path) const;

  /// The next asynchronous event, already acknowledged.
  ibv_async_event next_event(Caller caller = Caller::current()) const;
  bool has_event(std::chrono::milliseconds limit = moment) const;

  /// A file in the port's `counters` or `hw_counters`.
  std::uint64_t counter(const std::string& name) const;

  const Port port;
  ibv_device_attr limits{};
  int gid_index = 0;

 private:
  Owned<ibv_context> context_;
  Owned<ibv_pd> pd_;
};

/// The next completion, whatever its status.
ibv_wc next_completion(ibv_cq* cq, Caller caller = Caller::current());
/// Whether no completion comes. It takes one that does.
bool stays_empty(ibv_cq* cq, std::chrono::milliseconds limit = moment);

}  // namespace programs
