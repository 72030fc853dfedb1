// The sending half of a UD, special or raw packet QP. It keeps no state of its own.
#pragma once

#include "transport/requester.hpp"
#include "transport/ud/checksums.hpp"

namespace softhca::transport::ud {

class Requester final : public transport::Requester {
 public:
  Requester(Connection& connection, RequesterState& state, SendQueue& queue, memory::Reach& reach)
      : transport::Requester(connection, state, queue, reach) {}

  void sent(const Burst& burst) override;

 private:
  [[nodiscard]] std::uint32_t count_psns() const override;
  Result<> build(Burst& burst, std::uint32_t max_packets) override;
  Result<> build_large_send(Burst& burst);
  Result<> add_checksums(const Burst& burst);

  /// Stands in for the first bytes of a payload that has got checksums.
  std::optional<PacketStart> start_;
};

}  // namespace softhca::transport::ud
