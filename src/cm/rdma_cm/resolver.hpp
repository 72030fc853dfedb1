// From addresses to ports, GIDs and paths. It asks the fabric's tables and the machine's routes.
#pragma once

#include "cm/rdma_cm/id.hpp"

namespace softhca::cm {

/// Then the other loopback addresses may be other fabrics', and are not just the machine itself.
[[nodiscard]] bool listens_on_loopback(const Network& network);

/// Whether it is another machine's IP address, or another fabric's.
[[nodiscard]] bool has_remote_destination(const Network& network, const Id& id);

/// The port that has the id's source, which is neither the wildcard nor a loopback address.
Result<Attachment> attach_to_source(const Network& network, const Id& id);

struct Resolution {
  Attachment attachment;
  /// What a wildcard source becomes.
  Gid source_address;
};

/// The way to the id's destination, through the port that it is attached to if there is one.
Result<Resolution> resolve_destination(const Network& network, const Id& id);

/// All ports have the machine's IP addresses, so under `--devices` it is the listener that decides
/// which one `address` means: `near` if that will do, or else one of its kind. Null if none of the
/// `holders` of a service listens there.
const PortInfo* port_of_listener(const Network& network, std::span<Id* const> holders,
                                 const PortInfo& near, const Gid& address);

/// The path of an id whose address is resolved.
Result<wire::PathRecord> find_path(const Network& network, const Id& id,
                                   const Attachment& attachment);

}  // namespace softhca::cm
