// The requests of RDMA netlink's device interface, answered as Linux does for a user without
// privileges, except that everybody may add and delete links.
#pragma once

#include "abi/control/netlink_opening.hpp"
#include "abi/netlink/inventory.hpp"
#include "softhca/reason.hpp"

namespace softhca::netlink {

/// libmnl reads a page at a time.
inline constexpr std::size_t max_reply_size = 4096;
/// Of one datagram. Further ones get ENOBUFS, so that nobody holds the daemon for long.
inline constexpr std::size_t max_messages = 16;

/// `rdma link add` and `rdma link del`.
class LinkEditor {
 public:
  virtual Result<> add_link(std::string_view name, std::string_view type,
                            std::string_view interface) = 0;
  virtual Result<> delete_link(std::uint32_t device) = 0;

 protected:
  ~LinkEditor() = default;
};

/// The datagrams that answer the messages in one.
std::vector<Bytes> answer(const Inventory& inventory, const control::NetlinkOpening& asker,
                          ByteView datagram, LinkEditor* links = nullptr);

}  // namespace softhca::netlink
