// The umad and issm devices, through stock libibumad.
#include <fcntl.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_sm.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cstring>
#include <numeric>
#include <thread>

#include "programs/support/pair.hpp"

namespace programs::umad_test {
namespace {

constexpr int vendor_class = 0x33;
constexpr int patience_ms = 20'000;
constexpr std::size_t vendor_headers = 40;

/// A MAD of any length, behind its umad header.
struct Message {
  explicit Message(std::size_t size = 256)
      : bytes(umad_size() + size), length(static_cast<int>(size)) {}

  void* umad() { return bytes.data(); }
  template <class Packet = umad_vendor_packet>
  Packet& as() {
    return *static_cast<Packet*>(umad_get_mad(umad()));
  }
  Bytes from(std::size_t offset) {
    return Bytes(bytes).subspan(umad_size() + offset, length - offset);
  }

  std::vector<std::uint8_t> bytes;
  int length;
};

class Umad : public testing::Test {
 protected:
  void SetUp() override {
    if (ports_of(Link::infiniband).empty()) GTEST_SKIP() << "there is no InfiniBand port";
    port = ports_of(Link::infiniband).front();
    attributes = Device(port).query_port();
    for (int* fd : {&client, &server}) {
      *fd = umad_open_port(port.device.c_str(), port.number);
      ASSERT_GE(*fd, 0);
    }
  }
  void TearDown() override {
    for (const int fd : {client, server}) umad_close_port(fd);
  }

  /// The agent's id, or an errno with its sign turned.
  static int add_agent(int fd, std::uint64_t methods, std::uint32_t flags = 0) {
    umad_reg_attr wanted{vendor_class, 1, flags, {methods, 0}, 0x123456, 1};
    std::uint32_t id = 0;
    const int error = umad_register2(fd, &wanted, &id);
    return error != 0 ? -error : static_cast<int>(id);
  }

  Message vendor_get(std::size_t size = 256) const {
    Message message(size);
    message.as().mad_hdr = {1, vendor_class, 1, UMAD_METHOD_GET, 0, 0, htobe64(0x77'0000'0042)};
    std::memcpy(message.as().oui, "\x12\x34\x56", 3);
    if (size != 256) message.as().rmpp_hdr.rmpp_rtime_flags = UMAD_RMPP_FLAG_ACTIVE;
    umad_set_addr(message.umad(), attributes.lid, 1, 0, UMAD_QKEY);
    return message;
  }

  static Message receive(int fd, std::size_t size = 256) {
    Message message(size);
    EXPECT_GE(umad_recv(fd, message.umad(), &message.length, patience_ms), 0);
    return message;
  }

  Message ask(Message request, int agent) const {
    EXPECT_EQ(umad_send(client, agent, request.umad(), request.length, patience_ms, 0), 0);
    return receive(client);
  }

  Port port;
  ibv_port_attr attributes{};
  int client = -1, server = -1;
};

TEST_F(Umad, AResponseFindsItsRequestByTheUpperHalfOfTheTransactionId) {
  const int asker = add_agent(client, 0);
  const int answerer = add_agent(server, 1 << UMAD_METHOD_GET);
  Message request = vendor_get();
  ASSERT_EQ(umad_send(client, asker, request.umad(), 256, patience_ms, 0), 0);
  EXPECT_LT(umad_send(client, asker, request.umad(), 256, patience_ms, 0), 0)
      << "the same id twice";
  Message heard = receive(server);
  const std::uint64_t transaction = be64toh(heard.as().mad_hdr.tid);
  EXPECT_EQ(static_cast<std::uint32_t>(transaction), 0x42U);
  EXPECT_EQ(be16toh(umad_get_mad_addr(heard.umad())->lid), attributes.lid);

  heard.as().mad_hdr.method = UMAD_METHOD_GET_RESP;
  umad_set_addr(heard.umad(), attributes.lid, 1, 0, UMAD_QKEY);
  for (const std::uint64_t sent : {transaction + 1, transaction, transaction}) {
    heard.as().mad_hdr.tid = htobe64(sent);
    ASSERT_EQ(umad_send(server, answerer, heard.umad(), 256, 0, 0), 0);
  }
  EXPECT_EQ(be64toh(receive(client).as().mad_hdr.tid), transaction);
  EXPECT_EQ(umad_poll(client, 10), -ETIMEDOUT) << "the other two answer no request";
}

TEST_F(Umad, ARequestThatIsNotAnsweredGoesAgainAndThenComesBackAsItsHeader) {
  const int asker = add_agent(client, 0);
  add_agent(server, 1 << UMAD_METHOD_GET);
  Message request = vendor_get();
  ASSERT_EQ(umad_send(client, asker, request.umad(), 256, 1, 2), 0);
  Message over = receive(client);
  EXPECT_EQ(umad_status(over.umad()), ETIMEDOUT);
  EXPECT_EQ(over.length, 24);
  for (int copy = 0; copy < 3; ++copy)
    EXPECT_EQ(receive(server).as().mad_hdr.tid, over.as().mad_hdr.tid);
  EXPECT_EQ(umad_recv(server, over.umad(), &request.length, 0), -EAGAIN);
}

TEST_F(Umad, AMethodHasOneAgentAndAFileAtMost32) {
  const int first = add_agent(server, 1 << UMAD_METHOD_GET);
  EXPECT_EQ(add_agent(client, 1 << UMAD_METHOD_GET), -EINVAL);
  EXPECT_EQ(umad_unregister(server, first), 0);
  EXPECT_EQ(umad_unregister(server, first), -1);
  EXPECT_EQ(be16toh(ask(vendor_get(), add_agent(client, 0)).as().mad_hdr.status), 0x0c);
  for (int id = 1; id < 32; ++id) EXPECT_EQ(add_agent(client, 0), id);
  EXPECT_EQ(add_agent(client, 0), -ENOMEM);
  EXPECT_EQ(add_agent(server, 0, 2), -EINVAL);
}

TEST_F(Umad, AnRmppMessageCrossesWholeAndAShortReadKeepsIt) {
  const int asker = add_agent(client, 0);
  add_agent(server, 1 << UMAD_METHOD_GET);
  for (const std::size_t size : {257, 40 + 2 * 216, 100'001}) {
    Message sent = vendor_get(size);
    std::iota(sent.from(vendor_headers).begin(), sent.from(vendor_headers).end(), size);
    ASSERT_EQ(umad_send(client, asker, sent.umad(), sent.length, 0, 0), 0);
    Message start;
    EXPECT_EQ(umad_recv(server, start.umad(), &start.length, patience_ms), -ENOSPC);
    ASSERT_EQ(start.length, sent.length);
    Message whole = receive(server, size);
    EXPECT_TRUE(std::ranges::equal(whole.from(vendor_headers), sent.from(vendor_headers))) << size;
  }
}

TEST_F(Umad, AnAgentThatDoesRmppItselfGetsTheNextSegmentForItsAcknowledgement) {
  const int answerer = add_agent(server, 1 << UMAD_METHOD_GET, UMAD_USER_RMPP);
  Message sent = vendor_get(300);
  ASSERT_EQ(umad_send(client, add_agent(client, 0), sent.umad(), sent.length, 0, 0), 0);
  Message first = receive(server);
  umad_rmpp_hdr& header = first.as().rmpp_hdr;
  EXPECT_EQ(header.rmpp_rtime_flags & 7, 3) << "active and first";
  EXPECT_EQ(be32toh(header.paylen_newwin), 260U + 2 * 4);
  first.as().mad_hdr.method = UMAD_METHOD_GET_RESP;
  header = {1, 2, UMAD_RMPP_FLAG_ACTIVE, 0, htobe32(1), htobe32(2)};
  umad_set_addr(first.umad(), attributes.lid, 1, 0, UMAD_QKEY);
  ASSERT_EQ(umad_send(server, answerer, first.umad(), 256, 0, 0), 0);
  const umad_rmpp_hdr last = receive(server).as().rmpp_hdr;
  EXPECT_EQ(last.rmpp_rtime_flags & 7, 5) << "active and last";
  EXPECT_EQ(be32toh(last.paylen_newwin), 260U - 216 + 4);
}

TEST_F(Umad, BadWritesAreRefused) {
  const int agent = add_agent(client, 0);
  Message request = vendor_get();
  EXPECT_LT(umad_send(client, agent + 1, request.umad(), 256, 0, 0), 0);
  EXPECT_EQ(errno, EIO);
  EXPECT_LT(umad_send(client, 32, request.umad(), 256, 0, 0), 0);
  EXPECT_EQ(errno, EINVAL);
  EXPECT_LT(umad_send(client, agent, request.umad(), 35, 0, 0), 0);
  Message long_without_rmpp = vendor_get(257);
  long_without_rmpp.as().rmpp_hdr = {};
  EXPECT_LT(umad_send(client, agent, long_without_rmpp.umad(), 257, 0, 0), 0);
  EXPECT_EQ(errno, EINVAL);
}

TEST_F(Umad, ASetOfThePkeyTableReachesVerbsWithAnEvent) {
  const Device device(port);
  const int agent = umad_register(client, UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1, 0, nullptr);
  for (const int pkey : {0x8123, 0}) {
    Message set;
    set.as<umad_smp>() = {
        .base_version = 1,
        .mgmt_class = UMAD_CLASS_SUBN_DIRECTED_ROUTE,
        .class_version = 1,
        .method = UMAD_METHOD_SET,
        .attr_id = htobe16(UMAD_SM_ATTR_PKEY_TABLE),
        .attr_mod = htobe32(1),
        .dr_slid = 0xffff,
        .dr_dlid = 0xffff,
        .data = {static_cast<std::uint8_t>(pkey >> 8), static_cast<std::uint8_t>(pkey)}};
    umad_set_addr(set.umad(), 0xffff, 0, 0, 0);
    EXPECT_EQ(be16toh(ask(set, agent).as<umad_smp>().status), UMAD_SMP_DIRECTION);
    EXPECT_EQ(device.next_event().event_type, IBV_EVENT_PKEY_CHANGE);
    __be16 seen = 0;
    ASSERT_EQ(ibv_query_pkey(device.context(), port.number, 32, &seen), 0);
    EXPECT_EQ(be16toh(seen), pkey);
  }
}

TEST_F(Umad, TheIssmDeviceHasOneHolderWhosePortSaysSo) {
  std::array<char, 256> path{};
  ASSERT_EQ(umad_get_issm_path(port.device.c_str(), port.number, path.data(), path.size()), 0);
  const auto is_manager = [&] {
    return (Device(port).query_port().port_cap_flags & IBV_PORT_SM) != 0;
  };
  const int first = open(path.data(), O_RDWR);
  EXPECT_TRUE(is_manager());
  struct stat status {};
  ASSERT_EQ(fstat(first, &status), 0);
  EXPECT_TRUE(S_ISCHR(status.st_mode) && status.st_rdev == makedev(231, 64));
  EXPECT_EQ(open(path.data(), O_RDWR | O_NONBLOCK), -1);
  EXPECT_EQ(errno, EAGAIN);
  std::thread next([&] { EXPECT_EQ(close(open(path.data(), O_RDWR)), 0); });
  close(first);
  next.join();
  EXPECT_FALSE(is_manager());
}

}  // namespace
}  // namespace programs::umad_test
