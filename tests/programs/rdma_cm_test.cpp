// Stock librdmacm within one process: exact events, statuses, addresses and private data.
#include <fcntl.h>
#include <ifaddrs.h>
#include <infiniband/ib.h>
#include <net/if.h>
#include <rdma/rdma_verbs.h>

#include <csignal>
#include <future>
#include <thread>

#include "programs/support/device.hpp"
#include "programs/support/rdma_cm.hpp"

namespace cm::rdma_cm_test {
namespace {

constexpr int no_listener = 8;
constexpr int consumer_reject = 28;

using RdmaCm = TwoChannels;

using programs::has_roce;

bool has_infiniband() { return programs::Device().link() == programs::Link::infiniband; }
bool has_datagrams() { return programs::Device().offers(IBV_QPT_UD); }

ibv_qp_attr attributes_of(const Id& id) {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  require(ibv_query_qp(id->qp, &attributes, IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_PATH_MTU,
                       &initial) == 0,
          "ibv_query_qp");
  return attributes;
}

/// Sends `text` and returns what arrived. `way` is a datagram's destination.
std::string carry(const Id& from, const Id& to, std::string text,
                  const rdma_ud_param* way = nullptr) {
  const std::size_t header = way != nullptr ? sizeof(ibv_grh) : 0;
  std::string arrived(header + text.size(), '?');
  ibv_mr* source = rdma_reg_msgs(from.get(), text.data(), text.size());
  ibv_mr* sink = rdma_reg_msgs(to.get(), arrived.data(), arrived.size());
  require(rdma_post_recv(to.get(), nullptr, arrived.data(), arrived.size(), sink) == 0, "receive");
  ibv_ah_attr address = way != nullptr ? way->ah_attr : ibv_ah_attr{};
  ibv_ah* handle = way != nullptr ? ibv_create_ah(from->pd, &address) : nullptr;
  require((way != nullptr
               ? rdma_post_ud_send(from.get(), nullptr, text.data(), text.size(), source, 0, handle,
                                   way->qp_num)
               : rdma_post_send(from.get(), nullptr, text.data(), text.size(), source, 0)) == 0,
          "send");
  ibv_wc completion{};
  require(rdma_get_send_comp(from.get(), &completion) == 1, "rdma_get_send_comp");
  EXPECT_EQ(completion.status, IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_poll_cq(to->recv_cq, 1, &completion), 1);
  if (handle != nullptr) ibv_destroy_ah(handle);
  rdma_dereg_mr(source);
  rdma_dereg_mr(sink);
  return arrived.substr(header);
}

std::vector<Address> machine_addresses() {
  std::vector<Address> addresses;
  ifaddrs* all = nullptr;
  require(getifaddrs(&all) == 0, "getifaddrs");
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    std::memcpy(addresses.emplace_back().get(), entry->ifa_addr,
                family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  }
  freeifaddrs(all);
  return addresses;
}

Address infiniband_address(const ibv_gid& gid, std::uint16_t port) {
  sockaddr_ib native{.sib_family = AF_IB,
                     .sib_pkey = 0xffff,
                     .sib_sid = htobe64(std::uint64_t{RDMA_PS_IB} << 16 | port),
                     .sib_sid_mask = ~0ULL};
  std::memcpy(&native.sib_addr, &gid, sizeof gid);
  Address address;
  std::memcpy(address.get(), &native, sizeof native);
  return address;
}

ibv_gid infiniband_gid() { return programs::Device().address().gid; }

TEST_F(RdmaCm, AConnectionCarriesPrivateDataAndMessagesAndEndsInOrder) {
  const Id listener = server.listen();
  const Id active = client.route(client.create(), loopback(listener));
  const std::string hello(56, 'h');
  rdma_conn_param asked = carrying(hello);
  asked.responder_resources = 2;
  asked.initiator_depth = 4;
  asked.retry_count = 10;
  ASSERT_EQ(rdma_connect(active.get(), &asked), 0);

  const Event request = server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  const Id passive(request.id);
  EXPECT_EQ(request.listen_id, listener.get());
  EXPECT_EQ(request.data, hello);
  EXPECT_EQ(request.param.conn.responder_resources, 4);
  EXPECT_EQ(request.param.conn.initiator_depth, 2);
  EXPECT_EQ(request.param.conn.retry_count, 7);
  EXPECT_EQ(request.param.conn.qp_num, active->qp->qp_num);
  EXPECT_EQ(rdma_get_dst_port(passive.get()), rdma_get_src_port(active.get()));
  EXPECT_EQ(passive->port_num, has_roce() ? programs::ports_of(programs::Link::roce)[0].number : 1);
  add_qp(passive);
  ASSERT_EQ(accept(passive, std::string(196, 'w')), 0);
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_ESTABLISHED).data, std::string(196, 'w'));
  EXPECT_EQ(server.expect(RDMA_CM_EVENT_ESTABLISHED).id, passive.get());
  EXPECT_EQ(carry(active, passive, "ping"), "ping");
  EXPECT_EQ(carry(passive, active, "pong"), "pong");

  ASSERT_EQ(rdma_disconnect(active.get()), 0);
  server.expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_FALSE(client.readable());
  ASSERT_EQ(rdma_disconnect(passive.get()), 0);
  client.expect(RDMA_CM_EVENT_DISCONNECTED);
  client.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  server.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

TEST_F(RdmaCm, EachOfTheMachinesAddressesCanBeListenedOnAndReached) {
  for (Address address : machine_addresses()) {
    const std::string text = text_of(address.get());
    SCOPED_TRACE(text);
    const Id listener = server.listen(address);
    EXPECT_EQ(listener->verbs == nullptr, text.starts_with("127.") || text == "::1");
    reinterpret_cast<sockaddr_in*>(address.get())->sin_port = htons(port_of(listener));
    const Id active = client.dial(address);
    const Id passive = establish();
    EXPECT_EQ(text_of(rdma_get_local_addr(passive.get())), text);
    EXPECT_EQ(text_of(rdma_get_peer_addr(passive.get())), text);
    EXPECT_EQ(carry(active, passive, text), text);
  }
}

TEST_F(RdmaCm, AnIpv6WildcardServesIpv4UnlessItKeepsToItsFamily) {
  const Id both = server.listen(Address("::"));
  const Id active = client.dial(Address("127.0.1.1", port_of(both)));
  const Id passive = establish();
  EXPECT_EQ(text_of(rdma_get_local_addr(passive.get())), "127.0.1.1");
  EXPECT_EQ(bind_to(server.create(), Address("0.0.0.0", port_of(both))), EADDRNOTAVAIL);

  const Id only = server.create();
  ASSERT_EQ(set_option(only, RDMA_OPTION_ID_AFONLY, 1), 0);
  ASSERT_EQ(bind_to(only, Address("::")), 0);
  ASSERT_EQ(rdma_listen(only.get(), 0), 0);
  const Id refused = client.dial(loopback(only));
  client.expect(RDMA_CM_EVENT_REJECTED, consumer_reject);
  EXPECT_EQ(bind_to(server.create(), Address("0.0.0.0", port_of(only))), 0);
}

TEST_F(RdmaCm, AnInfinibandAddressUsesTheInfinibandPortAndHasMorePrivateData) {
  if (!has_infiniband()) GTEST_SKIP() << "the first port is not InfiniBand";
  const Id listener = server.listen(infiniband_address(infiniband_gid(), 0), RDMA_PS_IB);
  const Address address = infiniband_address(infiniband_gid(), port_of(listener));
  EXPECT_EQ(bind_to(server.create(RDMA_PS_IB), address), EADDRINUSE);
  EXPECT_EQ(bind_to(server.create(RDMA_PS_UDP), address), EPROTONOSUPPORT);
  const Id active = client.route(client.create(RDMA_PS_IB), address);
  EXPECT_EQ(connect(active, std::string(93, 'x')), EINVAL);
  ASSERT_EQ(connect(active, std::string(92, 'x')), 0);
  const Event request = server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  const Id passive(request.id);
  EXPECT_EQ(request.data, std::string(92, 'x'));
  add_qp(passive);
  ASSERT_EQ(accept(passive), 0);
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(passive->port_num, 1);
  EXPECT_EQ(attributes_of(active).ah_attr.is_global, 0);
  EXPECT_EQ(carry(active, passive, "native"), "native");
}

TEST_F(RdmaCm, AddressesThatAreNotTheMachinesFailAtOnce) {
  const Id id = client.create();
  EXPECT_EQ(bind_to(id, Address("2001:db8:dead::1")), EADDRNOTAVAIL);
  EXPECT_EQ(bind_to(id, Address("fe80::1")), EINVAL);
  ASSERT_EQ(rdma_resolve_addr(id.get(), nullptr, Address("2001:db8:dead::1", 1).get(), 60000), 0);
  client.expect(RDMA_CM_EVENT_ADDR_ERROR, -ENETUNREACH);

  if (!has_infiniband()) return;
  ibv_gid absent = infiniband_gid();
  absent.raw[9] ^= 0xff;
  const Id native = client.create(RDMA_PS_IB);
  client.resolve_address(native, infiniband_address(absent, 1));
  ASSERT_EQ(rdma_resolve_route(native.get(), 60000), 0);
  client.expect(RDMA_CM_EVENT_ROUTE_ERROR, -EINVAL);
}

TEST_F(RdmaCm, WithoutAListenerAConnectionIsRejectedAndADatagramServiceUnreachable) {
  const Id stream = client.dial(Address("127.0.0.1", 9));
  client.expect(RDMA_CM_EVENT_REJECTED, no_listener);
  if (!has_datagrams()) return;
  const Id datagram = client.dial(Address("127.0.0.1", 9), RDMA_PS_UDP);
  client.expect(RDMA_CM_EVENT_UNREACHABLE, 1);
}

TEST_F(RdmaCm, PrivateDataThatIsTooLongIsRefused) {
  const Id listener = server.listen();
  const Id active = client.route(client.create(), loopback(listener));
  EXPECT_EQ(connect(active, std::string(57, 'x')), EINVAL);
  ASSERT_EQ(connect(active), 0);
  const Id passive = server.take_request();
  const std::string why(149, 'n');
  EXPECT_EQ(error_of(rdma_reject(passive.get(), why.data(), 149)), EINVAL);
  ASSERT_EQ(rdma_reject(passive.get(), why.data(), 148), 0);
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED, consumer_reject).data, why.substr(1));

  const Id second = client.dial(loopback(listener));
  EXPECT_EQ(accept(server.take_request(), std::string(197, 'x')), EINVAL);
  client.expect(RDMA_CM_EVENT_REJECTED, consumer_reject);
}

TEST_F(RdmaCm, APortIsSharedOnlyByIdsThatAllAllowItAndDoNotListen) {
  Id first = server.create();
  const Id second = server.create();
  for (const Id* id : {&std::as_const(first), &second}) {
    ASSERT_EQ(set_option(*id, RDMA_OPTION_ID_REUSEADDR, 1), 0);
  }
  ASSERT_EQ(bind_to(first, Address("0.0.0.0")), 0);
  EXPECT_GE(port_of(first), 32768);
  const Address address("0.0.0.0", port_of(first));
  EXPECT_EQ(bind_to(server.create(), address), EADDRNOTAVAIL);
  EXPECT_EQ(bind_to(server.create(RDMA_PS_UDP), address), 0);
  ASSERT_EQ(bind_to(second, address), 0);
  EXPECT_EQ(error_of(rdma_listen(second.get(), 0)), EADDRNOTAVAIL);
  first.reset();
  EXPECT_EQ(rdma_listen(second.get(), 0), 0);
}

TEST_F(RdmaCm, CallsOutOfTurnAndBadOptionsAreRefused) {
  const Id id = client.create();
  EXPECT_EQ(set_option(id, RDMA_OPTION_ID_TOS, 1), EINVAL);
  EXPECT_EQ(set_option(id, 99, 1), ENOSYS);
  EXPECT_EQ(error_of(rdma_set_option(id.get(), RDMA_OPTION_ID, 0, nullptr, 1)), EFAULT);
  client.resolve_address(id, Address("127.0.0.1", 9));
  EXPECT_EQ(bind_to(id, Address("0.0.0.0")), EINVAL);
  EXPECT_EQ(error_of(rdma_listen(id.get(), 0)), EINVAL);
  EXPECT_EQ(connect(id), EINVAL);
  EXPECT_EQ(accept(id), EINVAL);
  EXPECT_EQ(error_of(rdma_disconnect(id.get())), EINVAL);
  EXPECT_EQ(error_of(rdma_resolve_route(id.get(), 0)), EINVAL);
  EXPECT_EQ(error_of(rdma_join_multicast(id.get(), Address("239.0.0.1").get(), nullptr)), EINVAL);
  EXPECT_FALSE(client.readable());
}

TEST_F(RdmaCm, TypeOfServiceAndTimeoutReachBothQps) {
  if (!has_roce()) GTEST_SKIP() << "the fabric has no RoCE port";
  const Id listener = server.listen();
  Id active = client.create();
  ASSERT_EQ(set_option(active, RDMA_OPTION_ID_TOS, std::uint8_t{0x68}), 0);
  ASSERT_EQ(set_option(active, RDMA_OPTION_ID_ACK_TIMEOUT, std::uint8_t{19}), 0);
  active = client.route(std::move(active), loopback(listener));
  ASSERT_EQ(connect(active), 0);
  const Id passive = establish();
  for (const ibv_qp_attr& attributes : {attributes_of(active), attributes_of(passive)}) {
    EXPECT_EQ(attributes.ah_attr.grh.traffic_class, 0x68);
    EXPECT_EQ(attributes.timeout, 19);
  }
}

TEST_F(RdmaCm, AProgramCanSupplyItsOwnPath) {
  const Id listener = server.listen();
  const Id active = client.create();
  client.resolve_address(active, loopback(listener));
  const rdma_ib_addr& gids = active->route.addr.addr.ibaddr;
  ibv_port_attr port{};
  ASSERT_EQ(ibv_query_port(active->verbs, active->port_num, &port), 0);
  ibv_path_data path{
      .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
      .path = {.dgid = gids.dgid,
               .sgid = gids.sgid,
               .dlid = htons(port.lid),
               .slid = htons(port.lid),
               .pkey = 0xffff,
               .mtu = IBV_MTU_512}};
  ASSERT_EQ(rdma_set_option(active.get(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof path),
            0);
  client.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
  add_qp(active);
  ASSERT_EQ(connect(active), 0);
  EXPECT_EQ(attributes_of(establish()).path_mtu, IBV_MTU_512);
}

TEST_F(RdmaCm, RequestsBeyondTheBacklogComeInOrderAsSoonAsThereIsRoom) {
  const Id listener = server.listen(Address("0.0.0.0"), RDMA_PS_TCP, 1);
  std::vector<Id> clients;
  for (const char* name : {"a", "b", "c"}) {
    clients.push_back(client.dial(loopback(listener), RDMA_PS_TCP, name));
  }
  for (const char* name : {"a", "b", "c"}) {
    const Event request = server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    const Id passive(request.id);
    EXPECT_EQ(request.data, padded(name, 56));
  }
}

TEST_F(RdmaCm, DestroyingAListenerWithdrawsAndRejectsItsUnreadRequests) {
  Id listener = server.listen();
  const Id active = client.dial(loopback(listener));
  ASSERT_TRUE(server.readable(Channel::patience_ms));
  listener.reset();
  EXPECT_FALSE(server.readable());
  client.expect(RDMA_CM_EVENT_REJECTED, consumer_reject);
}

TEST_F(RdmaCm, AMigratedIdTakesItsUnreadEventsAlong) {
  const Channel other;
  const Id listener = other.listen();
  const Id active = client.dial(loopback(listener));
  ASSERT_TRUE(other.readable(Channel::patience_ms));
  ASSERT_EQ(rdma_migrate_id(listener.get(), server.get()), 0);
  EXPECT_FALSE(other.readable());
  const Id passive = establish();
  EXPECT_EQ(passive->channel, server.get());
}

TEST_F(RdmaCm, WaitingForAnEventHeedsNonBlockingModeSignalsAndCancellation) {
  rdma_cm_event* event = nullptr;
  ASSERT_EQ(fcntl(client.get()->fd, F_SETFL, O_NONBLOCK), 0);
  EXPECT_EQ(error_of(rdma_get_cm_event(client.get(), &event)), EAGAIN);

  struct sigaction interrupt {};
  struct sigaction before {};
  interrupt.sa_handler = [](int) {};
  ASSERT_EQ(sigaction(SIGUSR1, &interrupt, &before), 0);
  std::packaged_task wait([&] { return error_of(rdma_get_cm_event(server.get(), &event)); });
  auto outcome = wait.get_future();
  std::thread waiter(std::move(wait));
  while (outcome.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    pthread_kill(waiter.native_handle(), SIGUSR1);
  }
  waiter.join();
  sigaction(SIGUSR1, &before, nullptr);
  EXPECT_EQ(outcome.get(), EINTR);

  pthread_t cancelled{};
  void* result = nullptr;
  const auto wait_for_ever = [](void* channel) -> void* {
    rdma_cm_event* never = nullptr;
    rdma_get_cm_event(static_cast<rdma_event_channel*>(channel), &never);
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&cancelled, nullptr, wait_for_ever, server.get()), 0);
  pthread_cancel(cancelled);
  pthread_join(cancelled, &result);
  EXPECT_EQ(result, PTHREAD_CANCELED);
  server.resolve_address(server.create(), Address("127.0.0.1", 9));
}

TEST_F(RdmaCm, ADatagramServiceTellsItsQpAndTheWayToIt) {
  if (!has_datagrams()) GTEST_SKIP() << "the device has no UD QPs";
  const Id listener = server.listen(Address("0.0.0.0"), RDMA_PS_UDP);
  const Id active = client.route(client.create(RDMA_PS_UDP), loopback(listener));
  EXPECT_EQ(connect(active, std::string(181, 'q')), EINVAL);
  ASSERT_EQ(connect(active, std::string(180, 'q')), 0);
  const Event request = server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  const Id passive(request.id);
  EXPECT_EQ(request.data, std::string(180, 'q'));
  add_qp(passive);
  ASSERT_EQ(accept(passive, std::string(136, 'r')), 0);
  const Event reply = client.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(reply.data, std::string(136, 'r'));
  EXPECT_EQ(reply.param.ud.qkey, RDMA_UDP_QKEY);
  EXPECT_EQ(carry(active, passive, "datagram", &reply.param.ud), "datagram");

  const Id unwanted = client.dial(loopback(listener), RDMA_PS_UDP);
  ASSERT_EQ(rdma_reject(server.take_request().get(), "no", 2), 0);
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE, 2).data, padded("no", 136));
}

TEST_F(RdmaCm, MembersOfAGroupHearEachOtherOnEitherLinkLayer) {
  if (!has_datagrams()) GTEST_SKIP() << "the device has no UD QPs";
  for (const Address& group :
       {Address("239.1.2.3"), Address("ff0e::123"), infiniband_address({{0xff, 0x12, 1}}, 0)}) {
    if (group.storage.ss_family == AF_IB && !has_infiniband()) continue;
    SCOPED_TRACE(group.storage.ss_family);
    std::array<Id, 2> members;
    Event joined{};
    for (Id& member : members) {
      member = client.create(RDMA_PS_UDP);
      client.resolve_address(member, group);
      add_qp(member);
      ASSERT_EQ(rdma_join_multicast(member.get(), group.get(), nullptr), 0);
      joined = client.expect(RDMA_CM_EVENT_MULTICAST_JOIN);
    }
    EXPECT_EQ(joined.param.ud.qp_num, 0xffffffU);
    EXPECT_EQ(joined.param.ud.ah_attr.dlid >= 0xc000,
              group.storage.ss_family == AF_IB || !has_roce());
    EXPECT_EQ(carry(members[0], members[1], "to all", &joined.param.ud), "to all");
    for (const Id& member : members) EXPECT_EQ(rdma_leave_multicast(member.get(), group.get()), 0);
  }
}

TEST_F(RdmaCm, LeavingAGroupWithdrawsTheUnreadJoin) {
  const Address group("239.1.2.3");
  const Id id = client.create(RDMA_PS_UDP);
  client.resolve_address(id, group);
  ASSERT_EQ(rdma_join_multicast(id.get(), group.get(), nullptr), 0);
  ASSERT_TRUE(client.readable());
  ASSERT_EQ(rdma_leave_multicast(id.get(), group.get()), 0);
  EXPECT_FALSE(client.readable());
}

TEST_F(RdmaCm, AConnectionMayBeFlushedOnlyOnAnAdapterThatHasTheOperation) {
  constexpr unsigned flushes = 3U << 8;
  const Id listener = server.listen();
  const Id id = client.dial(loopback(listener));
  const Id accepted = establish();
  ibv_qp_attr attributes{};
  ibv_qp_init_attr created{};
  programs::must(ibv_query_qp(accepted->qp, &attributes, IBV_QP_ACCESS_FLAGS, &created));
  const bool rxe = std::string(ibv_get_device_name(accepted->verbs->device)).starts_with("rxe");
  EXPECT_EQ(attributes.qp_access_flags & flushes, rxe ? flushes : 0U);
}

}  // namespace
}  // namespace cm::rdma_cm_test
