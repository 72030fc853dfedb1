// What a ConnectX-3 does for IP packets: checksums, and spreading them over work queues.
#include <arpa/inet.h>
#include <infiniband/mlx4dv.h>

#include "programs/support/features.hpp"

namespace programs::offload_test {
namespace {

using Octets = std::vector<std::uint8_t>;

void add_half(Octets& to, std::size_t half) {
  to.insert(to.end(), {static_cast<std::uint8_t>(half >> 8), static_cast<std::uint8_t>(half)});
}

void add_bytes(Octets& to, const Octets& more) { to.insert(to.end(), more.begin(), more.end()); }

void set_checksum(Octets& in, std::size_t at, const Octets& covered) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < covered.size(); ++i) sum += covered[i] * (i % 2 == 0 ? 256 : 1);
  const std::uint64_t checksum = 0xffff - sum % 0xffff;
  in[at] = static_cast<std::uint8_t>(checksum >> 8);
  in[at + 1] = static_cast<std::uint8_t>(checksum);
}

struct Packet {
  std::string from = "192.0.2.1", to = "192.0.2.2";
  std::uint16_t from_port = 9, to_port = 7;
  std::uint8_t protocol = IPPROTO_UDP;
  std::size_t data = 1301;

  bool ipv6() const { return from.find(':') != std::string::npos; }

  /// Without `checksums` those fields hold rubbish.
  Octets bytes(Link link, bool checksums = true) const {
    const std::size_t size = ipv6() ? 16 : 4;
    Octets addresses(2 * size);
    ::inet_pton(ipv6() ? AF_INET6 : AF_INET, from.c_str(), addresses.data());
    ::inet_pton(ipv6() ? AF_INET6 : AF_INET, to.c_str(), &addresses[size]);

    const bool tcp = protocol == IPPROTO_TCP;
    Octets segment;
    for (const std::size_t half : {std::size_t{from_port}, std::size_t{to_port}, 8 + data})
      add_half(segment, half);
    segment.resize((tcp ? 20 : 8) + data);
    fill(std::span(segment).last(data), 1);
    Octets covered = addresses;
    add_half(covered, protocol);
    add_half(covered, segment.size());
    add_bytes(covered, segment);
    set_checksum(segment, tcp ? 16 : 6, checksums ? covered : Octets{1});

    Octets ip = ipv6() ? Octets{0x60, 0, 0, 0} : Octets{0x45, 0};
    add_half(ip, segment.size() + (ipv6() ? 0 : 20));
    add_bytes(ip, ipv6() ? Octets{protocol, 64} : Octets{0, 0, 0, 0, 64, protocol, 0, 0});
    add_bytes(ip, addresses);
    if (!ipv6()) set_checksum(ip, 10, checksums ? ip : Octets{1});

    Octets all = link == Link::roce ? Octets{2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2} : Octets{};
    add_half(all, ipv6() ? 0x86dd : 0x0800);
    if (link == Link::infiniband) add_half(all, 0);
    add_bytes(all, ip);
    add_bytes(all, segment);
    return all;
  }
};

void take_to_rtr(ibv_qp* qp, std::uint8_t port) {
  ibv_qp_attr to{.qp_state = IBV_QPS_INIT, .port_num = port};
  must(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PORT));
  to.qp_state = IBV_QPS_RTR;
  must(ibv_modify_qp(qp, &to, IBV_QP_STATE));
}

Owned<ibv_flow> sniff(ibv_qp* qp, std::uint8_t port) {
  ibv_flow_attr rule{.type = IBV_FLOW_ATTR_SNIFFER, .size = sizeof rule, .port = port};
  return own(ibv_create_flow(qp, &rule));
}

/// A QP that is ready to send on mlx4. On Ethernet it is a raw one.
struct Sender : Side {
  explicit Sender(const Port& port, Link link)
      : Side(port, {.type = link == Link::roce ? IBV_QPT_RAW_PACKET : IBV_QPT_UD}) {
    if (link == Link::infiniband) {
      qp.connect(qp.address());
      return;
    }
    take_to_rtr(qp.get(), port.number);
    qp.move_to(IBV_QPS_RTS);
  }

  void send(const Octets& bytes, unsigned flags = 0) const {
    std::ranges::copy(bytes, buffer.data());
    EXPECT_EQ(qp.execute({.local = {buffer.segment(0, 21), buffer.segment(21, bytes.size() - 21)},
                          .flags = IBV_SEND_SIGNALED | flags}),
              IBV_WC_SUCCESS);
    EXPECT_TRUE(std::ranges::equal(buffer.bytes(0, bytes.size()), bytes));
  }
};

class OffloadTest : public ScenarioTest {
 protected:
  void SetUp() override {
    ScenarioTest::SetUp();
    if (!IsSkipped() && !is_model(Device(port), "mlx4")) GTEST_SKIP() << "another model";
  }
};

SCENARIO_SUITE(ChecksumOffload, OffloadTest, .types = {IBV_QPT_UD});

TEST_P(ChecksumOffload, WritesThemOnRequestAndChecksThemOnArrival) {
  const Sender side(port, link());
  EXPECT_TRUE(advertises(side.device, IBV_DEVICE_RAW_IP_CSUM));
  EXPECT_TRUE(advertises(side.device, IBV_DEVICE_UD_IP_CSUM));
  const auto rule = link() == Link::roce ? sniff(side.qp.get(), port.number) : nullptr;
  // Says whether its completion has IBV_WC_IP_CSUM_OK.
  const auto arrives = [&](const Octets& sent, unsigned flags, const Octets& expected) {
    side.qp.receive({side.buffer.segment(page, page)});
    side.send(sent, flags);
    const ibv_wc arrival = side.qp.received();
    const std::size_t skipped = side.qp.headroom();
    EXPECT_TRUE(std::ranges::equal(side.buffer.bytes(page + skipped, arrival.byte_len - skipped),
                                   expected));
    return (arrival.wc_flags & IBV_WC_IP_CSUM_OK) != 0;
  };
  for (const Packet& packet : {Packet{}, Packet{.data = 3}, Packet{.protocol = IPPROTO_TCP},
                               Packet{"2001:db8::1", "2001:db8::2"}}) {
    const Octets right = packet.bytes(link());
    const Octets wrong = packet.bytes(link(), false);
    EXPECT_EQ(arrives(wrong, IBV_SEND_IP_CSUM, right), !packet.ipv6());
    EXPECT_EQ(arrives(right, 0, right), !packet.ipv6());
    EXPECT_FALSE(arrives(wrong, 0, wrong));
    // Its last byte, and one of its IP header.
    for (const std::size_t at : {right.size() - 1, std::size_t{link() == Link::roce ? 22U : 12U}}) {
      Octets damaged = right;
      damaged[at] ^= 1;
      EXPECT_FALSE(arrives(damaged, 0, damaged));
    }
  }
  const Octets no_ip(200, 7);
  EXPECT_FALSE(arrives(no_ip, IBV_SEND_IP_CSUM, no_ip));
}

/// The key of Microsoft's published examples of the Toeplitz hash.
constexpr std::array<std::uint8_t, 40> example_key{
    0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3,
    0x8f, 0xb0, 0xd0, 0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3,
    0x80, 0x30, 0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa};
constexpr std::uint64_t by_ipv4 = IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4;
constexpr std::uint64_t by_ipv6 = IBV_RX_HASH_SRC_IPV6 | IBV_RX_HASH_DST_IPV6;
constexpr std::uint64_t by_addresses = by_ipv4 | by_ipv6;
constexpr std::uint64_t by_tcp_ports = IBV_RX_HASH_SRC_PORT_TCP | IBV_RX_HASH_DST_PORT_TCP;

int move(ibv_wq* wq, ibv_wq_state state) {
  ibv_wq_attr to{.attr_mask = IBV_WQ_ATTR_STATE, .wq_state = state};
  return ibv_modify_wq(wq, &to);
}

/// mlx4's largest table, with a receive posted to each work queue.
struct Spreader : Sender {
  static constexpr std::uint8_t log_size = 7;
  static constexpr std::uint32_t size = 1U << log_size;

  explicit Spreader(const Port& port) : Sender(port, Link::roce) {
    std::uint8_t log_range = log_size;
    if (is_model(device, "mlx4")) {
      must(mlx4dv_set_context_attr(device.context(), MLX4DV_SET_CTX_ATTR_LOG_WQS_RANGE_SZ,
                                   &log_range));
    }
    for (std::uint32_t i = 0; i < size; ++i) {
      ibv_wq_init_attr shape{.wq_type = IBV_WQT_RQ,
                             .max_wr = 3,
                             .max_sge = 1 + i % 8,
                             .pd = device.pd(),
                             .cq = cq.get()};
      owners.push_back(own(ibv_create_wq(device.context(), &shape)));
      queues.push_back(owners.back().get());
      must(move(queues[i], IBV_WQS_RDY));
      post(i);
    }
    table = own(try_table(0, log_size));
  }

  ibv_rwq_ind_table* try_table(std::size_t first, std::uint32_t log_entries) {
    ibv_rwq_ind_table_init_attr entries{log_entries, &queues[first]};
    return ibv_create_rwq_ind_table(device.context(), &entries);
  }

  ibv_qp* try_qp(std::uint64_t fields) const {
    std::array key = example_key;
    ibv_qp_init_attr_ex shape{
        .qp_type = IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
        .pd = device.pd(),
        .rwq_ind_tbl = table.get(),
        .rx_hash_conf = {IBV_RX_HASH_FUNC_TOEPLITZ, key.size(), key.data(), fields}};
    return ibv_create_qp_ex(device.context(), &shape);
  }

  /// On mlx5 the QP has no states.
  Owned<ibv_flow> start(ibv_qp* spreading) const {
    if (is_model(device, "mlx4")) take_to_rtr(spreading, device.port.number);
    return sniff(spreading, device.port.number);
  }

  void post(std::uint64_t queue) const {
    ibv_sge segment = buffer.segment(page, page);
    ibv_recv_wr request{.wr_id = queue, .sg_list = &segment, .num_sge = 1};
    ibv_recv_wr* bad = nullptr;
    must(ibv_post_wq_recv(queues[queue], &request, &bad));
  }

  std::uint64_t queue_for(const Octets& frame) const {
    send(frame);
    const ibv_wc arrival = next_completion(cq.get());
    EXPECT_EQ(arrival.status, IBV_WC_SUCCESS);
    EXPECT_EQ(arrival.qp_num, queues.at(arrival.wr_id)->wq_num);
    EXPECT_TRUE(std::ranges::equal(buffer.bytes(page, arrival.byte_len), frame));
    post(arrival.wr_id);
    return arrival.wr_id;
  }

  Owned<ibv_cq> cq = device.create_cq();
  std::vector<Owned<ibv_wq>> owners;
  std::vector<ibv_wq*> queues;
  Owned<ibv_rwq_ind_table> table;
};

class RssTest : public ScenarioTest {
 protected:
  void SetUp() override {
    ScenarioTest::SetUp();
    if (!IsSkipped() && !is_model(Device(port), "mlx4") && !is_model(Device(port), "mlx5")) {
      GTEST_SKIP() << "another model";
    }
  }
};

SCENARIO_SUITE(Rss, RssTest, .links = {Link::roce});

TEST_P(Rss, PicksTheWorkQueueByThePublishedHashes) {
  struct Example {
    Packet packet;
    std::uint32_t of_addresses, with_ports;
  };
  // These addresses are only bytes in frames, which never leave the fabric.
  const std::array examples{
      Example{{"66.9.149.187", "161.142.100.80", 2794, 1766}, 0x323e8fc2, 0x51ccc178},
      Example{{"199.92.111.2", "65.69.140.83", 14230, 4739}, 0xd718262a, 0xc626b0ea},
      Example{{"3ffe:2501:200:1fff::7", "3ffe:2501:200:3::1", 2794, 1766}, 0x2cc18cd5, 0x40207d3d}};
  const Spreader side(port);
  for (auto [packet, of_addresses, with_ports] : examples) {
    // A QP of mlx5 hashes only one version of IP.
    const std::uint64_t left_out = is_model(side.device, "mlx4") ? 0
                                   : packet.ipv6()               ? by_ipv4
                                                                 : by_ipv6;
    const auto qp = own(side.try_qp((by_addresses & ~left_out) | by_tcp_ports));
    const auto rule = side.start(qp.get());
    EXPECT_EQ(side.queue_for(packet.bytes(Link::roce)), of_addresses % Spreader::size);
    packet.protocol = IPPROTO_TCP;
    EXPECT_EQ(side.queue_for(packet.bytes(Link::roce)), with_ports % Spreader::size);
    EXPECT_EQ(side.queue_for(Octets(64, 2)), 0U);
  }
}

TEST_P(Rss, AWorkQueueFlushesInErrorAndStartsAgainThroughReset) {
  const Spreader side(port);
  const auto qp = own(side.try_qp(by_ipv4));
  const auto rule = side.start(qp.get());
  const Octets for_the_first(64, 2);
  must(move(side.queues[0], IBV_WQS_ERR));
  expect_completion(side.cq.get(), 0, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(move(side.queues[0], IBV_WQS_RDY), EINVAL);
  must(move(side.queues[0], IBV_WQS_RESET));
  EXPECT_EQ(move(side.queues[0], IBV_WQS_ERR), EINVAL);
  side.send(for_the_first);
  EXPECT_TRUE(stays_empty(side.cq.get()));
  must(move(side.queues[0], IBV_WQS_RDY));
  side.post(0);
  EXPECT_EQ(side.queue_for(for_the_first), 0U);
  EXPECT_FALSE(side.device.has_event());
}

TEST_P(Rss, RefusesWhatTheDriverDoes) {
  if (!is_model(Device(port), "mlx4")) GTEST_SKIP() << "another model";
  Spreader side(port);
  ibv_device_attr_ex limits{};
  must(ibv_query_device_ex(side.device.context(), nullptr, &limits));
  EXPECT_EQ(limits.rss_caps.max_rwq_indirection_table_size, Spreader::size);
  EXPECT_EQ(limits.rss_caps.supported_qpts, 1U << IBV_QPT_RAW_PACKET);
  EXPECT_EQ(limits.rss_caps.rx_hash_fields_mask, 0xffU);

  EXPECT_EQ(error_of(side.try_table(2, 1)), 0);
  EXPECT_EQ(error_of(side.try_table(1, 1)), EINVAL);
  EXPECT_EQ(error_of(side.try_qp(IBV_RX_HASH_SRC_IPV4)), EOPNOTSUPP);
  EXPECT_EQ(error_of(side.try_qp(by_tcp_ports)), EOPNOTSUPP);
  const auto qp = own(side.try_qp(by_addresses));
  EXPECT_EQ(ibv_destroy_rwq_ind_table(side.table.get()), EBUSY);
  EXPECT_EQ(ibv_destroy_wq(side.queues[0]), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(side.cq.get()), EBUSY);
}

TEST(AFlowRule, MayBeForAUdQp) {
  const Device device;
  if (!advertises(device, IBV_DEVICE_MANAGED_FLOW_STEERING)) GTEST_SKIP() << "no steering";
  const QueuePair qp(device, {.type = IBV_QPT_UD});
  const auto rule = sniff(qp.get(), device.port.number);
  EXPECT_EQ(ibv_destroy_qp(qp.get()), EBUSY);
}

}  // namespace
}  // namespace programs::offload_test
