// Tells a subnet manager other than the built-in one of the virtual functions' GUIDs, as a physical
// function's driver does. Otherwise its administrator gives them no paths and no multicast groups.
#pragma once

#include "subnet/clients.hpp"

namespace softhca::subnet {

class AliasRegistrar {
 public:
  AliasRegistrar(fabric::Subnet& subnet, Clients& clients) : subnet_(subnet), clients_(clients) {}

  /// Sends what has changed, and everything to a new manager.
  void step(Instant now);

 private:
  /// The manager's LID, the port's, and how often the port has been asked to register again.
  using Term = std::tuple<Lid, Lid, std::uint32_t>;
  struct Told {
    std::optional<ClientId> client;
    Term term;
    std::vector<Guid> guids;
  };

  void update(const fabric::SubnetPort& port, Told& told, Instant now);
  /// For one block, with those of `guids` that are not 0.
  void send(const fabric::SubnetPort& port, ClientId client, wire::MadMethod method,
            std::size_t block, std::span<const Guid> guids, Instant now);

  fabric::Subnet& subnet_;
  Clients& clients_;
  std::map<PortAddress, Told> told_;
  std::uint32_t seen_topology_ = 0;
  std::uint32_t last_transaction_ = 0;
};

}  // namespace softhca::subnet
