// The built-in subnet administrator: a request in, its whole response out.
#pragma once

#include "subnet/group_table.hpp"

namespace softhca::subnet {

class Administrator {
 public:
  static constexpr std::size_t max_services = 4096;

  explicit Administrator(fabric::Subnet& subnet) : subnet_(subnet), groups_(subnet) {}

  /// For a request that has reached the port of a built-in manager. A table comes as an RMPP
  /// message, and anything else as one MAD.
  Bytes answer(const fabric::SubnetPort& manager, wire::Mad mad, Instant now);

 private:
  struct Service {
    wire::ServiceRecord record;
    Instant expiry;
  };

  OrRefusal<> serve(const ManagedSubnet& managed, const wire::MadHeader& header, Instant now,
                    Selection& selection);
  OrRefusal<> select(const ManagedSubnet& managed, wire::RecordKind kind, Instant now,
                     Selection& selection);
  OrRefusal<wire::ServiceRecord> change_service(const ManagedSubnet& managed, const Query& query,
                                                bool adds, Instant now);

  fabric::Subnet& subnet_;
  GroupTable groups_;
  std::map<std::tuple<std::uint64_t, Gid, Pkey>, Service> services_;
};

}  // namespace softhca::subnet
