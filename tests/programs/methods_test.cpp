// The ioctl ABI, and the verbs that only it has: imports, prefetching and device memory.
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#include "programs/support/features.hpp"
#include "programs/support/transcript.hpp"

namespace programs::methods_test {
namespace {

/// The errno of a message that is made by hand.
int call(const Device& device, std::uint32_t driver, std::uint16_t object, std::uint16_t method,
         const std::vector<ib_uverbs_attr>& attributes, int extra_length = 0) {
  const std::size_t size = sizeof(ib_uverbs_ioctl_hdr) + attributes.size() * sizeof attributes[0];
  std::vector<std::uint64_t> message(size / sizeof(std::uint64_t));
  auto& header = *reinterpret_cast<ib_uverbs_ioctl_hdr*>(message.data());
  header.length = static_cast<std::uint16_t>(size + extra_length);
  header.object_id = object;
  header.method_id = method;
  header.num_attrs = static_cast<std::uint16_t>(attributes.size());
  header.driver_id = driver;
  std::ranges::copy(attributes, header.attrs);
  return ::ioctl(device.context()->cmd_fd, RDMA_VERBS_IOCTL, &header) == 0 ? 0 : errno;
}

TEST(AMethod, IsCheckedAsLinuxDoes) {
  const Device device;
  const Buffer buffer(device, page);
  constexpr std::uint16_t unknown = 0xfff;
  std::uint32_t driver = 0;
  // Any other driver's id is invalid.
  while (driver < 32 && call(device, driver, unknown, 0, {}) == EINVAL) ++driver;
  ASSERT_EQ(call(device, driver, unknown, 0, {}), EPROTONOSUPPORT);
  const auto query = [&](const std::vector<ib_uverbs_attr>& attributes, int extra_length = 0) {
    return call(device, driver, UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR, attributes, extra_length);
  };
  std::array<std::uint64_t, 3> answers{};
  const auto output = [&](std::uint16_t id, std::uint16_t size) {
    return ib_uverbs_attr{id, size, 0, {}, {reinterpret_cast<std::uintptr_t>(&answers.at(id - 1))}};
  };
  const std::vector right{
      ib_uverbs_attr{UVERBS_ATTR_QUERY_MR_HANDLE, 0, 0, {}, {buffer.region->handle}},
      output(UVERBS_ATTR_QUERY_MR_RESP_LKEY, 4), output(UVERBS_ATTR_QUERY_MR_RESP_RKEY, 4),
      output(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, 8)};
  const auto with = [&](const ib_uverbs_attr& more) {
    std::vector all = right;
    all.push_back(more);
    return query(all);
  };
  EXPECT_EQ(query(right), 0);
  EXPECT_EQ(answers,
            (std::array<std::uint64_t, 3>{buffer.region->lkey, buffer.region->rkey, page}));
  EXPECT_EQ(with({unknown}), 0);
  EXPECT_EQ(with({unknown, 0, UVERBS_ATTR_F_MANDATORY}), EPROTONOSUPPORT);
  EXPECT_EQ(with(right[1]), EINVAL);
  EXPECT_EQ(query({right[0], right[1], right[2]}), EINVAL);
  EXPECT_EQ(query({right[0], right[1], right[2], output(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, 4)}),
            EINVAL);
  EXPECT_EQ(query(right, 8), EINVAL);
  EXPECT_EQ(call(device, driver, UVERBS_OBJECT_MR, unknown, {}), EPROTONOSUPPORT);
}

/// NCCL and UCX take any other errno for a yes.
TEST_IN_CHILD(Dmabuf, IsDeniedToAProbeWithoutAWord) {
  start_transcript();
  const Device device;
  EXPECT_EQ(error_of(ibv_reg_dmabuf_mr(device.pd(), 0, page, 0, -1, 0)), EOPNOTSUPP);
  EXPECT_EQ(times_told(), 0U);
}

TEST(RelaxedOrdering, IsAccepted) {
  Pair pair;
  const Buffer target(pair.b.device, page, full_access | IBV_ACCESS_RELAXED_ORDERING);
  fill(pair.a.buffer.bytes(0, page), 1);
  EXPECT_EQ(
      pair.a.qp.execute({IBV_WR_RDMA_WRITE, {pair.a.buffer.segment(0, page)}, target.remote()}),
      IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(target.bytes(), 1));
}

class Mlx5Test : public ConnectedTest {
 protected:
  void SetUp() override {
    ConnectedTest::SetUp();
    if (!IsSkipped() && !is_model(local->device, "mlx5")) GTEST_SKIP() << "another model";
  }
};

SCENARIO_SUITE(Methods, Mlx5Test, .links = {Link::infiniband}, .places = both_places);

TEST_P(Methods, AnImportedContextSharesDomainsAndRegions) {
  const auto context = own(ibv_import_device(::dup(local->device.context()->cmd_fd)));
  ibv_pd* pd = ibv_import_pd(context.get(), local->device.pd()->handle);
  ASSERT_NE(pd, nullptr);
  ibv_mr* imported = ibv_import_mr(pd, local->buffer.region->handle);
  ASSERT_NE(imported, nullptr);
  EXPECT_EQ(imported->rkey, local->buffer.region->rkey);
  EXPECT_EQ(imported->length, local->buffer.size());
  ibv_unimport_mr(imported);
  EXPECT_EQ(ibv_import_mr(pd, 12345), nullptr);

  const Mapping memory(page);
  fill(memory.bytes(), 1);
  const auto region = own(ibv_reg_mr(pd, memory.data(), page, 0));
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE, {segment_of(*region, 0, page)}, peer->remote()}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(peer->holds_only(0, page, 1));
  ibv_unimport_pd(pd);
}

TEST_P(Methods, APrefetchBringsPagesIn) {
  const Mapping memory(4 * page);
  const auto region =
      local->device.register_memory(memory.bytes(), full_access | IBV_ACCESS_ON_DEMAND);
  const auto prefetch = [&](ibv_sge segment) {
    return ibv_advise_mr(local->device.pd(), IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
                         IBV_ADVISE_MR_FLAG_FLUSH, &segment, 1);
  };
  EXPECT_EQ(prefetch(segment_of(*region, page + 1, page)), 0);
  std::array<unsigned char, 4> present{};
  must(::mincore(memory.data(), memory.size(), present.data()));
  EXPECT_EQ(present, (std::array<unsigned char, 4>{0, 1, 1, 0}));
  EXPECT_EQ(prefetch(segment_of(*region, 1, 4 * page)), EFAULT);
  EXPECT_EQ(prefetch(local->buffer.segment(0, page)), EINVAL);
}

TEST_P(Methods, ANullRegionSwallowsAndGivesZeros) {
  const auto null = own(ibv_alloc_null_mr(local->device.pd()));
  peer->fill(0, 300, 1);
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_READ,
                               {{0, 100, null->lkey}, local->buffer.segment(0, 200)},
                               peer->remote()}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(local->buffer.bytes(0, 200), 1, 100));
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE, {{0, 300, null->lkey}}, peer->remote()}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(peer->is_untouched());
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_READ, {local->buffer.segment(0, 8)}, {0, null->lkey}}),
            IBV_WC_REM_ACCESS_ERR);
}

ibv_dm* allocate(const Device& device, std::size_t length) {
  ibv_alloc_dm_attr wanted{.length = length};
  return ibv_alloc_dm(device.context(), &wanted);
}

TEST_P(Methods, DeviceMemoryIsReachedByCopiesAndByPeers) {
  ibv_dm* memory = allocate(local->device, 1024);
  ASSERT_NE(memory, nullptr);
  auto region =
      own(ibv_reg_dm_mr(local->device.pd(), memory, 64, 512, full_access | IBV_ACCESS_ZERO_BASED));
  std::vector<std::uint8_t> bytes(256);
  fill(bytes, 1);
  must(ibv_memcpy_to_dm(memory, 64, bytes.data(), bytes.size()));
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE, {{0, 256, region->lkey}}, peer->remote()}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(peer->holds_only(0, 256, 1));
  const auto write_at = [&, key = region->rkey](std::uint64_t offset) {
    return peer->run([=](Side& side) {
      return side.qp.execute({IBV_WR_RDMA_WRITE, {side.buffer.segment(4, 252)}, {offset, key}});
    });
  };
  EXPECT_EQ(write_at(260), IBV_WC_SUCCESS);
  must(ibv_memcpy_from_dm(bytes.data(), memory, 64 + 260, 252));
  EXPECT_TRUE(holds(std::span(bytes).first(252), 1, 4));
  EXPECT_EQ(write_at(261), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(ibv_free_dm(memory), EBUSY);
  region.reset();
  EXPECT_EQ(ibv_free_dm(memory), 0);
}

TEST(DeviceMemory, RunsOutAndComesBack) {
  if (!is_model(Device(), "mlx5")) GTEST_SKIP() << "another model";
  if (!in_own_fabric({"--adapter", "mlx5"})) return;
  const Device device;
  ibv_device_attr_ex limits{};
  must(ibv_query_device_ex(device.context(), nullptr, &limits));
  for (int round = 0; round < 2; ++round) {
    ibv_dm* all = allocate(device, limits.max_dm_size);
    ASSERT_NE(all, nullptr);
    EXPECT_EQ(allocate(device, 64), nullptr);
    EXPECT_EQ(errno, ENOMEM);
    must(ibv_free_dm(all));
  }
}

/// It packs rings and records between data of the program's own, and starts each ring on a page.
struct Arena : Mapping {
  Arena() : Mapping(MiB) {}

  static void* allocate(ibv_pd* /*pd*/, void* self, std::size_t size, std::size_t alignment,
                        std::uint64_t /*type*/) {
    Arena& arena = *static_cast<Arena*>(self);
    if (size > sizeof(std::uint64_t)) alignment = page;
    const std::size_t start = (arena.used + alignment - 1) / alignment * alignment;
    arena.used = start + size + sizeof(std::uint64_t);
    arena.guards.push_back(start + size);
    arena.word(start + size) = start + size;
    return arena.data() + start;
  }

  std::size_t used = 0;
  std::vector<std::size_t> guards;
};

TEST_P(Methods, AParentDomainTakesItsQueuesFromTheProgramsAllocator) {
  Arena arena;
  ibv_parent_domain_init_attr wanted{
      .pd = local->device.pd(),
      .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
      .alloc = Arena::allocate,
      .free = [](ibv_pd*, void*, void*, std::uint64_t) {},
      .pd_context = &arena};
  const auto parent = own(ibv_alloc_parent_domain(local->device.context(), &wanted));
  ibv_cq_init_attr_ex cq_shape{
      .cqe = 16, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent.get()};
  const auto cq = own(ibv_cq_ex_to_cq(ibv_create_cq_ex(local->device.context(), &cq_shape)));
  ibv_qp_init_attr shape{
      .send_cq = cq.get(), .recv_cq = cq.get(), .cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC};
  auto qp = own(ibv_create_qp(parent.get(), &shape));
  QpAddress self = local->qp.address();
  self.number = qp->qp_num;
  for (QpChange step : {local->qp.to_init(), local->qp.to_rtr(self), local->qp.to_rts()}) {
    must(ibv_modify_qp(qp.get(), &step.attributes, step.mask));
  }
  fill(local->buffer.bytes(0, 100), 1);
  const Request request{
      IBV_WR_RDMA_WRITE, {local->buffer.segment(0, 100)}, local->buffer.remote(page)};
  ibv_send_wr posted = local->qp.work_request(request), *bad = nullptr;
  for (int round = 0; round < 40; ++round) {
    must(ibv_post_send(qp.get(), &posted, &bad));
    expect_completion(cq.get(), 0);
  }
  EXPECT_TRUE(holds(local->buffer.bytes(page, 100), 1));
  qp.reset();
  EXPECT_GE(arena.guards.size(), 4U);
  for (const std::size_t guard : arena.guards) EXPECT_EQ(arena.word(guard), guard);
}

}  // namespace
}  // namespace programs::methods_test
