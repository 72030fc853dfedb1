// The requests of RDMA netlink's device interface, answered as Linux does for a user without
// privileges.
#pragma once

#include "abi/control/netlink_opening.hpp"
#include "abi/netlink/inventory.hpp"

namespace softhca::netlink {

/// libmnl reads a page at a time.
inline constexpr std::size_t max_reply_size = 4096;
/// Of one datagram. Further ones get ENOBUFS, so that nobody holds the daemon for long.
inline constexpr std::size_t max_messages = 16;

/// The datagrams that answer the messages in one.
std::vector<Bytes> answer(const Inventory& inventory, const control::NetlinkOpening& asker,
                          ByteView datagram);

}  // namespace softhca::netlink
