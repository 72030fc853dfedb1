// Linux's rules for sharing a port.
#include "cm/rdma_cm/port_table.hpp"

#include "base/result.hpp"

namespace softhca::cm {
namespace {

constexpr unsigned ephemeral_count = PortTable::last_ephemeral - PortTable::first_ephemeral + 1;
constexpr std::uint64_t space_mask = ~std::uint64_t{0xffff};

/// An InfiniBand address names its space in the service id, as far as its mask goes.
Result<PortSpace> space_of(const Id& id) {
  if (id.source.family != Family::infiniband) return id.space;
  const std::uint64_t mask = id.source.service_mask & space_mask;
  for (const PortSpace space : {PortSpace::ib, PortSpace::tcp, PortSpace::udp}) {
    const bool allowed = id.space == PortSpace::ib || id.space == space;
    if (allowed && (id.source.service & mask) == (service_id(space, 0) & mask)) return space;
  }
  return refuse(reasons::WrongPortSpace{id.source.service, raw(id.space)});
}

bool same_address(const Endpoint& a, const Endpoint& b) {
  return a.family == b.family && a.address == b.address && (!a.link_local() || a.scope == b.scope);
}

bool surely_differ(const Endpoint& a, const Endpoint& b) {
  return !a.wildcard_or_loopback() && !b.wildcard_or_loopback() && !same_address(a, b);
}

/// Whether two ids on one port can be told apart by the rest of their addresses.
bool distinct(const Id& a, const Id& b) {
  const bool both_aimed = a.destination.port != 0 && b.destination.port != 0;
  return (both_aimed && a.destination.port != b.destination.port) ||
         surely_differ(a.source, b.source) ||
         (both_aimed && surely_differ(a.destination, b.destination));
}

}  // namespace

PortTable::PortTable(std::uint64_t seed)
    : last_picked_(static_cast<std::uint16_t>(first_ephemeral + seed % ephemeral_count)) {}

Result<> PortTable::claim(Id& id) {
  SOFTHCA_LET(space, space_of(id));
  std::uint16_t port = id.source.port;
  if (port == 0) {
    SOFTHCA_LET(picked, pick_ephemeral(id, space));
    port = picked;
  } else {
    SOFTHCA_TRY(check_sharing(id, service_id(space, port), id.reuse_address));
  }
  const std::uint64_t service = service_id(space, port);
  id.source.port = port;
  if (id.source.family == Family::infiniband) {
    id.source.service = service;
    id.source.service_mask = ~std::uint64_t{0};
  }
  id.bound_service = service;
  holders_[service].push_back(&id);
  return {};
}

Result<> PortTable::check_exclusive(const Id& id) const {
  return check_sharing(id, id.bound_service.value_or(0), false);
}

void PortTable::release(Id& id) {
  if (!id.bound_service) return;
  const auto entry = holders_.find(*id.bound_service);
  std::erase(entry->second, &id);
  if (entry->second.empty()) holders_.erase(entry);
  id.bound_service.reset();
}

std::span<Id* const> PortTable::holders(std::uint64_t service) const {
  const auto entry = holders_.find(service);
  if (entry == holders_.end()) return {};
  return entry->second;
}

Result<> PortTable::check_sharing(const Id& id, std::uint64_t service, bool reuse) const {
  const auto port = static_cast<std::uint16_t>(service);
  for (const Id* other : holders(service)) {
    if (other == &id || (reuse && other->reuse_address)) continue;
    if (id.keeps_to_family() && other->keeps_to_family() &&
        id.source.family != other->source.family) {
      continue;
    }
    if (id.source.wildcard_or_loopback() || other->source.wildcard_or_loopback()) {
      return refuse(reasons::PortOverlapsWildcard{port});
    }
    if (same_address(id.source, other->source)) return refuse(reasons::PortInUse{port});
  }
  return {};
}

Result<std::uint16_t> PortTable::pick_ephemeral(const Id& id, PortSpace space) {
  for (unsigned tries = 0; tries < ephemeral_count; ++tries) {
    last_picked_ = last_picked_ == last_ephemeral ? first_ephemeral : last_picked_ + 1;
    if (std::ranges::all_of(holders(service_id(space, last_picked_)),
                            [&](const Id* other) { return distinct(id, *other); })) {
      return last_picked_;
    }
  }
  return refuse(reasons::NoFreePort{ephemeral_count});
}

}  // namespace softhca::cm
