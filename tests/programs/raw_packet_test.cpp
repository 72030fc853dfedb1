// Raw packet QPs, and the rules that steer Ethernet frames to them.
#include <arpa/inet.h>

#include "programs/support/features.hpp"

namespace programs::raw_packet_test {
namespace {

using Mac = std::array<std::uint8_t, 6>;
constexpr Mac station{2, 0, 0, 0, 0, 1}, other_station{2, 0, 0, 0, 0, 2};
constexpr Mac multicast_mac{1, 0, 0x5e, 0, 0, 1};
constexpr std::uint32_t host = 0xc0000201;

/// UDP in IPv4.
struct Frame {
  Mac to = station;
  std::uint16_t vlan = 0;
  std::uint32_t address = host;
  std::uint16_t udp_port = 7;

  std::vector<std::uint8_t> bytes() const {
    std::vector<std::uint8_t> all(to.begin(), to.end());
    const auto add = [&](std::initializer_list<std::uint32_t> halves) {
      for (const std::uint32_t half : halves) {
        all.push_back(static_cast<std::uint8_t>(half >> 8));
        all.push_back(static_cast<std::uint8_t>(half));
      }
    };
    add({0x0200, 0, 9});
    if (vlan != 0) add({0x8100, vlan});
    add({0x0800, 0x4500, 128, 0, 0, 64 << 8 | IPPROTO_UDP, 0, 0xc000, 0x0209});
    add({address >> 16, address, 9, udp_port, 108, 0});
    all.resize(all.size() + 100);
    fill(std::span(all).last(100), 1);
    return all;
  }
};

struct Rule {
  ibv_flow_attr head{.size = sizeof(Rule), .num_of_specs = 3};
  ibv_flow_spec_eth ethernet{.type = IBV_FLOW_SPEC_ETH, .size = sizeof ethernet};
  ibv_flow_spec_ipv4 ip{.type = IBV_FLOW_SPEC_IPV4, .size = sizeof ip};
  ibv_flow_spec_tcp_udp udp{.type = IBV_FLOW_SPEC_UDP, .size = sizeof udp};

  explicit Rule(const Mac& to, std::uint16_t priority = 0) {
    head.priority = priority;
    std::ranges::copy(to, ethernet.val.dst_mac);
    std::ranges::fill(ethernet.mask.dst_mac, 0xff);
  }
  explicit Rule(ibv_flow_attr_type kind) : head{.type = kind, .size = sizeof head} {}
};

struct Station : Side {
  explicit Station(std::uint8_t number)
      : Side({any_port().device, number}, {.type = IBV_QPT_RAW_PACKET}) {
    must(qp.modify({{.qp_state = IBV_QPS_INIT, .port_num = number}, IBV_QP_STATE | IBV_QP_PORT}));
    qp.move_to(IBV_QPS_RTR);
    qp.move_to(IBV_QPS_RTS);
    for (int count = 0; count < 32; ++count) qp.receive({buffer.segment(page, page)});
  }

  ibv_flow* try_rule(Rule rule) const {
    rule.head.port = device.port.number;
    return ibv_create_flow(qp.get(), &rule.head);
  }
  void add(const Rule& rule) { flows.push_back(own(try_rule(rule))); }

  std::vector<Owned<ibv_flow>> flows;
};

class RawPackets : public testing::Test {
 protected:
  void SetUp() override {
    if (!advertises(Device(), IBV_DEVICE_MANAGED_FLOW_STEERING)) GTEST_SKIP() << "no steering";
    if (!in_own_fabric({"--adapter", "mlx4,ports=eth+eth"})) return;
    sender.emplace(1);
    for (auto& receiver : receivers) receiver.emplace(2);
  }

  /// Sends it, and says which receivers got exactly its bytes, as in "ac".
  std::string takers_of(const Frame& frame) {
    const std::vector<std::uint8_t> bytes = frame.bytes();
    std::ranges::copy(bytes, sender->buffer.data());
    const Request request{
        .local = {sender->buffer.segment(0, 20), sender->buffer.segment(20, bytes.size() - 20)}};
    EXPECT_EQ(sender->qp.execute(request), IBV_WC_SUCCESS);
    std::string takers;
    for (char name = 'a'; const auto& receiver : receivers) {
      for (ibv_wc arrival{}; ibv_poll_cq(receiver->qp->recv_cq, 1, &arrival) == 1; takers += name) {
        EXPECT_TRUE(std::ranges::equal(receiver->buffer.bytes(page, arrival.byte_len), bytes));
      }
      ++name;
    }
    return takers;
  }

  /// Empty outside the fabric that has the two ports.
  std::optional<Station> sender;
  std::array<std::optional<Station>, 3> receivers;
  std::optional<Station>&a = receivers[0], &b = receivers[1], &c = receivers[2];
};

TEST_F(RawPackets, GoToTheRulesThatMatchForAsLongAsThoseExist) {
  if (!sender) return;
  EXPECT_EQ(takers_of({}), "");
  a->add(Rule(station));
  b->add(Rule(other_station));
  c->add(Rule(station));
  c->add(Rule(station));
  EXPECT_EQ(takers_of({}), "ac");
  EXPECT_EQ(takers_of({.to = other_station}), "b");
  EXPECT_EQ(ibv_destroy_qp(a->qp.get()), EBUSY);
  a->flows.clear();
  EXPECT_EQ(takers_of({}), "c");
  const PulledCable cable(c->device.port);
  EXPECT_EQ(takers_of({}), "");
}

TEST_F(RawPackets, MatchByVlanAddressAndPort) {
  if (!sender) return;
  Rule by_vlan(station), by_address(station), by_port(station);
  by_vlan.ethernet.val.vlan_tag = htons(5);
  by_vlan.ethernet.mask.vlan_tag = htons(0xfff);
  by_address.ip.val.dst_ip = htonl(host + 1);
  by_address.ip.mask.dst_ip = ~0U;
  by_port.udp.val.dst_port = htons(4000);
  by_port.udp.mask.dst_port = 0xffff;
  a->add(by_vlan);
  b->add(by_address);
  c->add(by_port);
  EXPECT_EQ(takers_of({.vlan = 6}), "");
  EXPECT_EQ(takers_of({.vlan = 5}), "a");
  EXPECT_EQ(takers_of({.address = host + 1}), "b");
  EXPECT_EQ(takers_of({.udp_port = 4000}), "c");
  EXPECT_EQ(takers_of({.vlan = 0x6005, .address = host + 1, .udp_port = 4000}), "abc");
}

TEST_F(RawPackets, StopAtTheBestPriorityUnlessItsRuleDoesNotTrap) {
  if (!sender) return;
  a->add(Rule(station, 2));
  b->add(Rule(station, 1));
  EXPECT_EQ(takers_of({}), "b");
  Rule tap(station, 0);
  tap.head.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
  c->add(tap);
  EXPECT_EQ(takers_of({}), "bc");
}

TEST_F(RawPackets, ThatNoRuleWantsGoToTheDefaultsAndASnifferSeesAll) {
  if (!sender) return;
  a->add(Rule(IBV_FLOW_ATTR_ALL_DEFAULT));
  b->add(Rule(IBV_FLOW_ATTR_MC_DEFAULT));
  b->add(Rule(other_station));
  c->add(Rule(IBV_FLOW_ATTR_SNIFFER));
  EXPECT_EQ(takers_of({}), "ac");
  EXPECT_EQ(takers_of({.to = multicast_mac}), "bc");
  EXPECT_EQ(takers_of({.to = other_station}), "bc");
}

TEST_F(RawPackets, RefuseWhatIsNoFrameOrNoRule) {
  if (!sender) return;
  Rule unknown(station);
  unknown.head.flags = IBV_FLOW_ATTR_FLAGS_EGRESS;
  EXPECT_EQ(error_of(a->try_rule(unknown)), EOPNOTSUPP);
  EXPECT_EQ(error_of(a->try_rule(Rule(station, 0x1000))), EINVAL);
  Rule rule(station);
  rule.head.port = 3;
  EXPECT_EQ(error_of(ibv_create_flow(a->qp.get(), &rule.head)), EINVAL);
  rule.head.port = 2;
  EXPECT_EQ(error_of(ibv_create_flow(QueuePair(a->device).get(), &rule.head)), EINVAL);
  EXPECT_EQ(a->qp.execute({.local = {a->buffer.segment(0, 13)}}), IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(b->qp.execute({.local = {b->buffer.segment(0, 10'000)}}), IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(c->qp.execute({IBV_WR_RDMA_WRITE, {c->buffer.segment(0, 64)}}), IBV_WC_LOC_QP_OP_ERR);
}

}  // namespace
}  // namespace programs::raw_packet_test
