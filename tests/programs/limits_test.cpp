// Every limit that a device reports can be reached, and the next request fails cleanly.
#include <cstring>
#include <list>

#include "programs/support/features.hpp"

namespace programs::limits_test {
namespace {

/// Makes `limit` objects, of which the `existing` are there already, and then one too many. Once
/// one has gone there is room again.
template <class Create>
auto exhaust(int limit, int existing, Create create) {
  std::vector<Owned<std::remove_pointer_t<decltype(create())>>> objects;
  while (existing + std::ssize(objects) < limit) {
    auto* object = create();
    if (object == nullptr) {
      give_up(std::string(std::strerror(errno)) + " after " + std::to_string(objects.size()));
    }
    objects.emplace_back(object);
  }
  EXPECT_EQ(error_of(create()), ENOMEM);
  objects[objects.size() / 2].reset();
  objects[objects.size() / 2] = own(create());
  EXPECT_EQ(error_of(create()), ENOMEM);
  return objects;
}

ibv_qp* create_qp(const Device& device, ibv_cq* cq, const ibv_qp_cap& capacity,
                  ibv_qp_type type = IBV_QPT_RC) {
  ibv_qp_init_attr shape{.send_cq = cq, .recv_cq = cq, .cap = capacity, .qp_type = type};
  return ibv_create_qp(device.pd(), &shape);
}

ibv_srq* create_srq(const Device& device, std::uint32_t requests, std::uint32_t segments) {
  ibv_srq_init_attr shape{.attr = {requests, segments}};
  return ibv_create_srq(device.pd(), &shape);
}

/// On mlx5, max_qp_wr counts blocks of 64 bytes. An RC request needs three, and 16 bytes an SGE.
std::uint32_t most_sends(const Device& device, std::uint32_t segments) {
  return device.limits.max_qp_wr / (is_model(device, "mlx5") ? 3 + (segments + 3) / 4 : 1);
}

/// Ten bytes each, with gaps.
std::vector<ibv_sge> pieces(const Buffer& buffer, std::size_t count) {
  std::vector<ibv_sge> all;
  while (all.size() < count) all.push_back(buffer.segment(16 * all.size(), 10));
  return all;
}

void expect_in_pieces(const Buffer& buffer, std::size_t count, unsigned seed) {
  for (std::size_t at = 0; at < count; ++at) {
    EXPECT_TRUE(holds(buffer.bytes(16 * at, 10), seed, 10 * at));
  }
}

TEST(Limits, OfProtectionDomains) {
  const Device device;
  // libmthca keeps one for its CQs. No earlier test may connect by rdma_cm, which takes some too.
  const int existing = is_model(device, "mthca") ? 2 : 1;
  exhaust(device.limits.max_pd, existing, [&] { return ibv_alloc_pd(device.context()); });
}

TEST(Limits, OfRequestsInBothQueuesOfAQp) {
  const std::uint32_t most = Device().limits.max_qp_wr;
  Pair pair(any_port(), {.capacity = {most_sends(Device(), 1), most, 1, 1, 0}});
  auto& [a, b] = pair;
  const int full = is_model(a.device, "mthca") ? -1 : ENOMEM;
  for (std::uint32_t id = 0; id < b.qp.capacity.max_recv_wr; ++id) b.qp.receive({}, id);
  // libqedr counts only the room in a receive queue, and its error numbers are negative.
  if (!is_model(b.device, "qedr")) {
    EXPECT_EQ(b.qp.try_receive({}), full);
  }
  // Some devices free an entry as soon as it is done, and have CQs smaller than their queues.
  const std::uint32_t sends =
      std::min<std::uint32_t>(most_sends(a.device, 1), a.device.limits.max_cqe);
  const bool drains = sends < most_sends(a.device, 1);
  if (drains) a.qp.move_to(IBV_QPS_SQD);
  for (std::uint32_t id = 0; id < a.qp.capacity.max_send_wr; ++id) {
    a.qp.post({.opcode = id < sends ? IBV_WR_SEND : IBV_WR_RDMA_WRITE,
               .flags = id < sends ? unsigned{IBV_SEND_SIGNALED} : 0U,
               .id = id});
  }
  EXPECT_EQ(a.qp.try_post({}), is_model(a.device, "qedr") ? -full : full);
  if (drains) a.qp.move_to(IBV_QPS_RTS);
  for (std::uint32_t id = 0; id < sends; ++id) {
    ASSERT_EQ(a.qp.sent().wr_id, id);
    ASSERT_EQ(b.qp.received().wr_id, id);
  }
  EXPECT_EQ(error_of(create_qp(a.device, a.qp->send_cq, {most + 1, 1, 1, 1, 0})), EINVAL);
  EXPECT_EQ(error_of(create_qp(a.device, a.qp->send_cq, {1, most + 1, 1, 1, 0})), EINVAL);
}

TEST(Limits, OfGatherAndScatterLists) {
  const ibv_device_attr limits = Device().limits;
  const std::uint32_t most = limits.max_sge;
  Pair pair(any_port(), {.capacity = {4, 4, most, most, 0}});
  auto& [a, b] = pair;
  for (std::size_t at = 0; at < most; ++at) fill(a.buffer.bytes(16 * at, 10), 1, 10 * at);
  b.qp.receive(pieces(b.buffer, most));
  EXPECT_EQ(a.qp.execute({.local = pieces(a.buffer, most)}), IBV_WC_SUCCESS);
  EXPECT_EQ(b.qp.received().byte_len, 10 * most);
  expect_in_pieces(b.buffer, most, 1);
  fill(b.buffer.bytes(), 2);
  EXPECT_EQ(
      a.qp.execute({IBV_WR_RDMA_READ, pieces(a.buffer, limits.max_sge_rd), b.buffer.remote()}),
      IBV_WC_SUCCESS);
  expect_in_pieces(a.buffer, limits.max_sge_rd, 2);

  // The provider may grant more than was asked for.
  const std::size_t granted = a.qp.capacity.max_send_sge;
  EXPECT_EQ(a.qp.execute({IBV_WR_RDMA_WRITE, pieces(a.buffer, granted), b.buffer.remote()}),
            IBV_WC_SUCCESS);
  // libqedr leaves a list that is too long to the adapter.
  if (!is_model(a.device, "qedr")) {
    EXPECT_NE(a.qp.try_post({.local = pieces(a.buffer, granted + 1)}), 0);
  }
  EXPECT_NE(a.qp.try_receive(pieces(a.buffer, a.qp.capacity.max_recv_sge + 1)), 0);
  // libmlx5 goes by the size of an entry, which has room for a few more.
  const bool by_size = is_model(a.device, "mlx5");
  EXPECT_EQ(error_of(create_qp(a.device, a.qp->send_cq, {1, 1, by_size ? 53 : most + 1, 1, 0})),
            EINVAL);
  EXPECT_EQ(error_of(create_qp(a.device, a.qp->send_cq, {1, 1, 1, by_size ? 33 : most + 1, 0})),
            EINVAL);
}

TEST(Limits, OfTheLargestQpAllAtOnce) {
  const Device device;
  const std::uint32_t requests = device.limits.max_qp_wr, segments = device.limits.max_sge;
  Pair pair(any_port(),
            {.capacity = {most_sends(device, segments), requests, segments, segments, 0}});
  expect_delivery(pair.a, pair.b, 1);
}

TEST(Limits, OfRequestsAndSegmentsInAnSrq) {
  Side a;
  const std::uint32_t most = a.device.limits.max_srq_wr, segments = a.device.limits.max_srq_sge;
  const auto srq = own(create_srq(a.device, most, segments));
  const Buffer target(a.device, page);
  QueuePair b(a.device, {.srq = srq.get()});
  connect(a.qp, b);
  for (std::uint32_t id = 0; id < most; ++id) b.receive(pieces(target, id == 0 ? segments : 0), id);
  ibv_srq_attr granted{};
  must(ibv_query_srq(srq.get(), &granted));
  for (std::uint32_t id = most; id < granted.max_wr; ++id) b.receive({}, id);
  EXPECT_NE(b.try_receive({}), 0);
  fill(a.buffer.bytes(), 1);
  for (std::uint32_t id = 0; id < most; ++id) {
    ASSERT_EQ(a.qp.execute({.local = {a.buffer.segment(0, id == 0 ? 10 * segments : 0)}}),
              IBV_WC_SUCCESS);
    ASSERT_EQ(b.received().wr_id, id);
  }
  expect_in_pieces(target, segments, 1);
  EXPECT_EQ(error_of(create_srq(a.device, most + 1, 1)), EINVAL);
  EXPECT_EQ(error_of(create_srq(a.device, 1, segments + 1)), EINVAL);
}

TEST(Limits, OfReadsAndAtomicsInFlight) {
  Side a(any_port(), {.capacity = {256, 1, 1, 1, 0}}), b;
  const auto asking = static_cast<std::uint8_t>(a.device.limits.max_qp_init_rd_atom);
  const auto serving = static_cast<std::uint8_t>(a.device.limits.max_qp_rd_atom);
  const QpSettings most{.initiator_depth = asking, .responder_depth = serving};
  QpChange rtr = a.qp.to_rtr(b.qp.address(), most), rts = a.qp.to_rts(most);
  ++rtr.attributes.max_dest_rd_atomic;
  ++rts.attributes.max_rd_atomic;
  must(a.qp.modify(a.qp.to_init()));
  EXPECT_EQ(a.qp.modify(rtr), EINVAL);
  must(a.qp.modify(a.qp.to_rtr(b.qp.address(), most)));
  EXPECT_EQ(a.qp.modify(rts), EINVAL);
  must(a.qp.modify(a.qp.to_rts(most)));
  b.qp.connect(a.qp.address(), most);
  EXPECT_EQ(a.qp.query().max_rd_atomic, asking);
  EXPECT_EQ(b.qp.query().max_dest_rd_atomic, serving);

  fill(b.buffer.bytes(), 1);
  std::vector<Request> reads;
  for (std::size_t at = 0; at < 8U * asking; at += 8) {
    reads.push_back({IBV_WR_RDMA_READ, {a.buffer.segment(at, 8)}, b.buffer.remote(at)});
  }
  a.qp.post_chain(reads);
  for (std::size_t count = 0; count < asking; ++count) expect_completion(a.qp->send_cq, 0);
  EXPECT_TRUE(a.buffer.holds_only(0, 8U * asking, 1));
}

/// Hundreds of thousands of objects take longer than a run of the tests should.
class AllLimits : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("SOFTHCA_TEST_ALL_LIMITS") == nullptr) GTEST_SKIP() << "see tools/test-limits";
  }

  const Device device;
  const ibv_device_attr& limits = device.limits;
};

TEST_F(AllLimits, OfQps) {
  if (is_model(device, "mthca")) GTEST_SKIP() << "one context has too few doorbell records";
  const auto cq = device.create_cq();
  const auto qps = exhaust(limits.max_qp, 0, [&] {
    return create_qp(device, cq.get(), {1, 1, 1, 1, 0});
  });
  EXPECT_EQ(qps.back()->state, IBV_QPS_RESET);
}

TEST_F(AllLimits, OfCqs) {
  if (is_model(device, "mthca")) GTEST_SKIP() << "one context has too few doorbell records";
  exhaust(limits.max_cq, 0,
          [&] { return ibv_create_cq(device.context(), 1, nullptr, nullptr, 0); });
}

TEST_F(AllLimits, OfSrqs) {
  if (is_model(device, "mthca")) GTEST_SKIP() << "one context has too few doorbell records";
  exhaust(limits.max_srq, 0, [&] { return create_srq(device, 1, 1); });
}

TEST_F(AllLimits, OfRegionsEachOnAPageOfItsOwn) {
  // Every other page, so that no two neighbours could share a mapping.
  const Mapping memory(2 * page * (limits.max_mr + 3), MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
  QueuePair qp(device);
  qp.connect(qp.address());
  std::size_t made = 0;
  const auto regions = exhaust(limits.max_mr, 0, [&] {
    return ibv_reg_mr(device.pd(), memory.data() + 2 * page * made++, page, full_access);
  });
  fill(memory.bytes(0, page), 1);
  EXPECT_EQ(
      qp.execute(
          {IBV_WR_RDMA_WRITE, {segment_of(*regions.front(), 0, page)}, remote_of(*regions.back())}),
      IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(memory.bytes(2 * page * (limits.max_mr - 1), page), 1));
}

TEST_F(AllLimits, OfWindows) {
  if (limits.max_mw == 0) GTEST_SKIP() << "no windows";
  exhaust(limits.max_mw, 0, [&] { return ibv_alloc_mw(device.pd(), IBV_MW_TYPE_1); });
}

TEST_F(AllLimits, OfEntriesInACq) {
  EXPECT_EQ(error_of(ibv_create_cq(device.context(), limits.max_cqe + 1, nullptr, nullptr, 0)),
            EINVAL);
  const auto cq = device.create_cq(limits.max_cqe);
  // A send queue gets its room back only through a poll, so it takes many to fill the CQ.
  const int depth = limits.max_qp_wr;
  std::list<QueuePair> qps;
  for (int id = 0; id < limits.max_cqe; ++id) {
    if (id % depth == 0) {
      qps.emplace_back(device,
                       QpShape{.capacity = {unsigned(depth), 1, 1, 1, 0}, .send_cq = cq.get()});
      qps.back().connect(qps.back().address());
    }
    qps.back().post({.opcode = IBV_WR_RDMA_WRITE, .id = unsigned(id)});
  }
  EXPECT_FALSE(device.has_event());
  for (int id = 0; id < limits.max_cqe; ++id) {
    ibv_wc completion{};
    ASSERT_TRUE(ibv_poll_cq(cq.get(), 1, &completion) == 1 && completion.wr_id == unsigned(id));
  }
}

/// Attaches `members` QPs to each of `groups` groups.
void fill_groups(int groups, int members) {
  const Device device;
  const auto cq = device.create_cq();
  std::vector<Owned<ibv_qp>> qps;
  for (int count = 0; count <= members; ++count) {
    qps.push_back(own(create_qp(device, cq.get(), {1, 1, 1, 1, 0}, IBV_QPT_UD)));
  }
  const auto call = [&](auto* verb, int member, int group) {
    ibv_gid gid{.raw = {0xff, 0x0e}};
    gid.global.interface_id = group + 1;
    return verb(qps[member].get(), &gid, 0xc001);
  };
  const auto for_all = [&](auto* verb) {
    for (int at = 0; at < groups * members; ++at) must(call(verb, at % members, at / members));
  };
  for_all(ibv_attach_mcast);
  if (groups == device.limits.max_mcast_grp) {
    EXPECT_EQ(call(ibv_attach_mcast, 0, groups), ENOMEM);
  }
  if (members == device.limits.max_mcast_qp_attach) {
    EXPECT_EQ(call(ibv_attach_mcast, members, 0), ENOMEM);
  }
  for_all(ibv_detach_mcast);
}

TEST(Limits, OfMulticastGroupsAndOfTheMembersOfOne) {
  const ibv_device_attr limits = Device().limits;
  if (limits.max_mcast_grp == 0) GTEST_SKIP() << "no multicast";
  fill_groups(limits.max_mcast_grp, 1);
  fill_groups(1, limits.max_mcast_qp_attach);
}

TEST_F(AllLimits, OfAllMulticastAttachments) {
  if (limits.max_mcast_grp == 0) GTEST_SKIP() << "no multicast";
  fill_groups(limits.max_total_mcast_qp_attach / limits.max_mcast_qp_attach,
              limits.max_mcast_qp_attach);
}

}  // namespace
}  // namespace programs::limits_test
