// Joins and leaves multicast groups for rdma_cm, by asking the port's subnet administrator,
// whichever that is.
#pragma once

#include "subnet/clients.hpp"
#include "wire/administration.hpp"

namespace softhca::subnet {

class MembershipClient final : public mad::Memberships {
 public:
  MembershipClient(Clients& clients, const mad::Network& network)
      : clients_(clients), network_(network) {}

  void join(PortId port, const wire::MemberRecord& record, Answer answer) override;
  void leave(PortId port, const wire::MemberRecord& record) override;
  /// Gives the answers for requests that could not even be sent.
  void report_failures();

  /// Any response of an administrator to a virtual function, whoever has asked.
  void overhear(PortAddress port, const wire::Mad& response);
  /// Leaves all groups that the virtual function is known to be in.
  void leave_all(std::uint32_t adapter, std::uint32_t physical);

 private:
  Result<> ask(PortId port, wire::MadMethod method, std::uint64_t components,
               const wire::MemberRecord& record);
  Result<ClientId> client_at(PortAddress port);
  void hear(const Delivery& delivery);

  Clients& clients_;
  const mad::Network& network_;
  std::map<PortAddress, ClientId> client_ids_;
  /// By the lower half of the transaction id.
  std::map<std::uint32_t, Answer> waiting_;
  std::vector<std::pair<Answer, Reason>> failed_;
  /// Of virtual functions, by port and group.
  std::map<std::pair<PortAddress, Gid>, wire::MemberRecord> overheard_;
  std::uint32_t last_transaction_ = 0;
};

}  // namespace softhca::subnet
