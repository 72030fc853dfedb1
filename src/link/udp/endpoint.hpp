// One process's end of the link to other machines.
#pragma once

#include <memory>

#include "fabric/uplink.hpp"
#include "link/link.hpp"
#include "wire/icrc.hpp"

namespace softhca::link {

/// Thread-safe.
class UdpEndpoint {
 public:
  /// Room for a batch, and for a payload on its way into one.
  struct Buffers {
    std::array<std::byte, fabric::batch_buffer_size> batch;
    std::array<std::byte, fabric::batch_buffer_size> staging;
    /// Of the batch, or of the latest one, which the next will probably follow.
    adapter::UdpRoute route;
    wire::Icrc icrc;
  };

  UdpEndpoint(const Environment& environment, fabric::Uplink& uplink);
  UdpEndpoint(const UdpEndpoint&) = delete;
  UdpEndpoint& operator=(const UdpEndpoint&) = delete;
  virtual ~UdpEndpoint();

  [[nodiscard]] const Environment& environment() const { return environment_; }
  [[nodiscard]] fabric::Uplink& uplink() const { return uplink_; }
  [[nodiscard]] adapter::NetworkState& state() const { return state_; }
  /// The most packets of that size that one QP sends ahead.
  [[nodiscard]] std::uint32_t greatest_window(std::uint32_t mtu) const;

  std::unique_ptr<Buffers> borrow_buffers();
  void return_buffers(std::unique_ptr<Buffers> buffers);

  /// `path` as the uplink takes it most cheaply.
  adapter::IpPath for_uplink(adapter::IpPath path);

  /// The QP has traffic with another machine.
  void note_use(const QpRecord& qp, Instant now);
  /// This process is busy with the link, and will poll again.
  void note_presence();

  /// A QP has had answers, and may have more to send or to flush.
  virtual void run(AdapterState& adapter, QpRecord& qp) = 0;

 protected:
  [[nodiscard]] ProcessId self() const { return environment_.site().locker.self; }

  const Environment& environment_;
  fabric::Uplink& uplink_;
  adapter::NetworkState& state_;

 private:
  std::uint32_t window_bytes_;
  std::array<std::atomic<Buffers*>, 4> spare_buffers_{};
};

}  // namespace softhca::link
