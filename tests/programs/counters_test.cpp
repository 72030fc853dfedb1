// The ports' traffic counters, to the packet and to the word.
#include "programs/support/pair.hpp"

namespace programs::counters_test {
namespace {

constexpr std::size_t bth = 12, icrc = 4, deth = 8, reth = 16, aeth = 4, immediate = 4;
constexpr std::size_t atomic_request = 28, atomic_response = 8;

struct Volume {
  std::uint64_t packets = 0, bytes = 0;

  bool operator==(const Volume&) const = default;
  friend void PrintTo(const Volume& volume, std::ostream* out) {
    *out << volume.bytes << " bytes in " << volume.packets << " packets";
  }
};

Volume volume_of(const Device& device, const std::string& direction) {
  return {device.counter("port_" + direction + "_packets"),
          4 * device.counter("port_" + direction + "_data")};
}

class CountersTest : public ConnectedTest {
 protected:
  /// What every packet has. RoCE v1 has a GRH, and v2 an IP and a UDP header.
  std::size_t framing() const {
    ibv_gid_entry row{};
    must(ibv_query_gid_ex(local->device.context(), port.number, 0, &row, 0));
    const bool ipv4 = row.gid.global.subnet_prefix == 0 && row.gid.raw[10] == 0xff;
    const std::size_t network = row.gid_type == IBV_GID_TYPE_ROCE_V2 ? (ipv4 ? 20 : 40) + 8 : 40;
    return (link() == Link::infiniband ? 8 : 14 + network) + bth + icrc +
           (type() == IBV_QPT_UD ? deth : 0);
  }

  /// Both ends are on one port, which so sends and receives the packets of both. Four requests
  /// make whole words, whatever the port had counted before.
  void expect_each(const Request& request, std::size_t packets, std::size_t other_bytes) {
    const Volume sent = volume_of(local->device, "xmit");
    const Volume received = volume_of(local->device, "rcv");
    for (int count = 0; count < 4; ++count) {
      peer->receive(0, Side::buffer_size);
      ASSERT_EQ(local->qp.execute(request), IBV_WC_SUCCESS);
    }
    const Volume added{4 * packets, 4 * (packets * framing() + other_bytes)};
    const auto plus_added = [&](Volume before) {
      return Volume{before.packets + added.packets, before.bytes + added.bytes};
    };
    EXPECT_EQ(volume_of(local->device, "xmit"), plus_added(sent));
    EXPECT_EQ(volume_of(local->device, "rcv"), plus_added(received));
  }

  Request request(ibv_wr_opcode opcode, std::size_t size) {
    return {opcode, {local->buffer.segment(0, size)}, peer->remote()};
  }
};

SCENARIO_SUITE(Counters, CountersTest, .types = all_types, .places = both_places);

TEST_P(Counters, CountASendWithItsHeadersPaddingAndAcknowledgement) {
  const std::size_t acks = type() == IBV_QPT_RC ? 1 : 0;
  expect_each(request(IBV_WR_SEND, 101), 1 + acks, 104 + acks * aeth);
  expect_each(request(IBV_WR_SEND_WITH_IMM, 8), 1 + acks, 8 + immediate + acks * aeth);
}

TEST_P(Counters, KeepWhatADestroyedQpHasCarriedAndLeaveOtherPortsAlone) {
  const auto others = ports_of(link() == Link::roce ? Link::infiniband : Link::roce);
  const auto elsewhere = [&] {
    return others.empty() ? Volume{} : volume_of(Device(others[0]), "xmit");
  };
  const Volume elsewhere_before = elsewhere();
  peer->receive(0, page);
  ASSERT_EQ(local->qp.execute(request(IBV_WR_SEND, 100)), IBV_WC_SUCCESS);
  const Volume before = volume_of(local->device, "xmit");
  reconnect({});
  EXPECT_EQ(volume_of(local->device, "xmit"), before);
  EXPECT_EQ(elsewhere(), elsewhere_before);
}

SCENARIO_SUITE(ReliableCounters, CountersTest, .places = both_places);

TEST_P(ReliableCounters, CountEveryPacketOfALongMessageAndOfItsResponse) {
  reconnect({.mtu = IBV_MTU_256});
  expect_each(request(IBV_WR_RDMA_WRITE, 2564), 11 + 1, reth + 2564 + aeth);
  expect_each(request(IBV_WR_RDMA_READ, 2564), 1 + 11, reth + 2564 + 2 * aeth);
  expect_each(request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8), 2, atomic_request + aeth + atomic_response);
}

}  // namespace
}  // namespace programs::counters_test
