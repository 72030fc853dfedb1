// From an address to a datagram's headers, and from a datagram that has arrived to an address.
#pragma once

#include "adapter/adapter.hpp"
#include "adapter/driver.hpp"

namespace softhca::embedded {

/// As a hop limit.
inline constexpr std::uint8_t any_distance = 0xff;

/// The first row of that type whose GID is of the same family as `gid`.
std::optional<std::uint8_t> find_like(const adapter::Port& port, const Gid& gid, GidType type);

/// For a request on a special QP, whose address has been checked.
Result<adapter::BuiltHeaders> build_headers(adapter::Adapter& adapter, const adapter::QpRecord& qp,
                                            const SendRequest& request, Psn psn);

Result<Destination> reply_to(const adapter::Port& port, const Sender& sender, ByteView buffer);

}  // namespace softhca::embedded
