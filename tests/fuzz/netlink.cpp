// Any bytes as a datagram of RDMA netlink. The replies must be well formed, and keep secrets.
// Sources: abi/netlink/*.cpp base/reason.cpp
#include <linux/netlink.h>

#include "abi/netlink/commands.hpp"
#include "fuzz/fuzz.hpp"

namespace softhca {
namespace {

using netlink::Attributes;

constexpr std::uint32_t hidden_device = 1;

class ThreeDevices final : public netlink::Inventory {
 public:
  [[nodiscard]] std::uint32_t device_count() const override { return 3; }
  [[nodiscard]] std::string_view name(std::uint32_t device) const override {
    check(device);
    return "device";
  }
  [[nodiscard]] PortNumber port_count(std::uint32_t device) const override {
    check(device);
    return 2;
  }
  [[nodiscard]] std::optional<std::string> devlink_address(std::uint32_t device) const override {
    check(device);
    return "1";
  }
  [[nodiscard]] Attributes describe_device(std::uint32_t device) const override {
    return check(device);
  }
  [[nodiscard]] Attributes describe_port(std::uint32_t device, PortNumber port) const override {
    return check(device, port);
  }
  [[nodiscard]] std::optional<Attributes> describe_node(std::string_view type,
                                                        std::optional<std::uint32_t> device,
                                                        PortNumber port) const override {
    if (type != "uverbs") return std::nullopt;
    return check(device.value_or(0), port != 0 ? port : 1);
  }
  [[nodiscard]] std::vector<netlink::Counter> counters(std::uint32_t device,
                                                       PortNumber port) const override {
    check(device, port);
    return {{"counter", 1}};
  }
  [[nodiscard]] std::vector<netlink::Resource> resources(
      std::uint32_t device, netlink::ResourceKind kind) const override {
    const std::array<std::byte, 700> largest{};
    return {kind == netlink::ResourceKind::qp ? 12U : 1U, {7, 1, check(device).add(1, largest)}};
  }

 private:
  static Attributes check(std::uint32_t device, PortNumber port = 1) {
    require(device < 3 && device != hidden_device, "only visible devices are asked about");
    require(port == 1 || port == 2, "only ports that exist are asked about");
    return Attributes().add_u8(1, 1);
  }
};

}  // namespace

void fuzz(ByteView input) {
  control::NetlinkOpening asker{.port_id = 99, .devlink = input.size() % 2 != 0};
  asker.devices.remove(hidden_device);
  for (const Bytes& datagram : netlink::answer(ThreeDevices(), asker, input)) {
    require(!datagram.empty() && datagram.size() <= netlink::max_reply_size, "a reply fits a page");
    for (ByteView rest = datagram; !rest.empty();) {
      const auto header = load_prefix<nlmsghdr>(rest);
      require(header.nlmsg_len >= sizeof header && header.nlmsg_len <= rest.size() &&
                  header.nlmsg_len % NLMSG_ALIGNTO == 0 && header.nlmsg_pid == asker.port_id,
              "a reply is a row of whole messages to the asker");
      rest = rest.subspan(header.nlmsg_len);
    }
  }
}

}  // namespace softhca
