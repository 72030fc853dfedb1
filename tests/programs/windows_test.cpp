// Keys that change: memory windows of both types, and re-registered regions.
#include "programs/support/features.hpp"

namespace programs::windows_test {
namespace {

constexpr unsigned remote_access = full_access & ~IBV_ACCESS_LOCAL_WRITE;

/// Side `b` opens windows onto its `memory`, and side `a` reaches through them.
class WindowTest : public CapabilityTest<IBV_DEVICE_MEM_WINDOW> {
 protected:
  void SetUp() override {
    CapabilityTest::SetUp();
    if (IsSkipped()) return;
    pair.emplace(port);
    memory.emplace(b().device, 4 * page, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    fill(a().buffer.bytes(0, page), 1);
  }

  Side& a() { return pair->a; }
  Side& b() { return pair->b; }
  Owned<ibv_mw> allocate(ibv_mw_type kind) { return own(ibv_alloc_mw(b().device.pd(), kind)); }

  ibv_mw_bind_info range(std::size_t offset, std::size_t length, unsigned access = remote_access) {
    return {memory->region.get(), memory->remote(offset).address, length, access};
  }
  Remote through(const Owned<ibv_mw>& window, std::size_t offset) {
    return {memory->remote(offset).address, window->rkey};
  }

  ibv_wc_status bind(const Owned<ibv_mw>& window, const ibv_mw_bind_info& to) {
    if (window->type == IBV_MW_TYPE_1) {
      ibv_mw_bind request{.send_flags = IBV_SEND_SIGNALED, .bind_info = to};
      must(ibv_bind_mw(b().qp.get(), window.get(), &request));
    } else {
      ibv_send_wr request{.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED};
      window->rkey = ibv_inc_rkey(window->rkey);
      request.bind_mw = {window.get(), window->rkey, to};
      ibv_send_wr* refused = nullptr;
      must(ibv_post_send(b().qp.get(), &request, &refused));
    }
    const ibv_wc completion = b().qp.sent();
    EXPECT_TRUE(completion.status != IBV_WC_SUCCESS || completion.opcode == IBV_WC_BIND_MW);
    return completion.status;
  }

  /// Reconnects after a failure.
  ibv_wc_status reach(Remote where, std::size_t length, ibv_wr_opcode how = IBV_WR_RDMA_WRITE) {
    const ibv_wc_status status = a().qp.execute({how, {a().buffer.segment(0, length)}, where});
    if (status != IBV_WC_SUCCESS) reconnect();
    return status;
  }

  void reconnect() {
    a().qp.move_to(IBV_QPS_RESET);
    b().qp.move_to(IBV_QPS_RESET);
    connect(a().qp, b().qp);
  }

  std::optional<Pair> pair;
  std::optional<Buffer> memory;
};

SCENARIO_SUITE(Windows, WindowTest);

TEST_P(Windows, OpenJustTheirRangeWithJustTheirAccess) {
  for (const ibv_mw_type kind : {IBV_MW_TYPE_1, IBV_MW_TYPE_2}) {
    const auto window = allocate(kind);
    EXPECT_EQ(reach(through(window, 104), 8), IBV_WC_REM_ACCESS_ERR);
    ASSERT_EQ(bind(window, range(104, 200, IBV_ACCESS_REMOTE_WRITE)), IBV_WC_SUCCESS);
    EXPECT_EQ(reach(through(window, 104), 200), IBV_WC_SUCCESS);
    EXPECT_EQ(reach(through(window, 103), 8), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(reach(through(window, 104), 201), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(reach(through(window, 104), 8, IBV_WR_RDMA_READ), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(reach(through(window, 104), 8, IBV_WR_ATOMIC_FETCH_AND_ADD), IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(reach(memory->remote(104), 8), IBV_WC_REM_ACCESS_ERR);
    EXPECT_TRUE(memory->holds_only(104, 200, 1));
    std::ranges::fill(memory->bytes(), 0);
  }
}

TEST_P(Windows, ServeReadsAndAtomicsButAreNoLocalKeys) {
  const auto window = allocate(IBV_MW_TYPE_1);
  ASSERT_EQ(bind(window, range(page, page)), IBV_WC_SUCCESS);
  memory->word(page) = 40;
  EXPECT_EQ(a().qp.execute({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                            .local = {a().buffer.segment(0, 8)},
                            .remote = through(window, page),
                            .compare_or_add = 2}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(reach(through(window, page), 8, IBV_WR_RDMA_READ), IBV_WC_SUCCESS);
  EXPECT_EQ(a().buffer.word(), 42U);
  EXPECT_EQ(b().qp.execute({.local = {{memory->remote(page).address, 8, window->rkey}}}),
            IBV_WC_LOC_PROT_ERR);
}

TEST_P(Windows, OfTypeOneLoseTheirOldKeyWithEachBindAndCloseWithAnEmptyOne) {
  const auto window = allocate(IBV_MW_TYPE_1);
  ASSERT_EQ(bind(window, range(0, 100)), IBV_WC_SUCCESS);
  const Remote first = through(window, 0);
  ASSERT_EQ(bind(window, range(0, 200)), IBV_WC_SUCCESS);
  EXPECT_EQ(reach(first, 8), IBV_WC_REM_ACCESS_ERR);
  const Remote second = through(window, 0);
  EXPECT_EQ(reach(second, 200), IBV_WC_SUCCESS);
  ASSERT_EQ(bind(window, range(0, 0)), IBV_WC_SUCCESS);
  EXPECT_EQ(reach(second, 8), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(reach(through(window, 0), 8), IBV_WC_REM_ACCESS_ERR);
  memory.reset();
}

TEST_P(Windows, KeepTheirRegionAndDomainInUseUntilTheyGo) {
  auto window = allocate(IBV_MW_TYPE_2);
  ASSERT_EQ(bind(window, range(0, 100)), IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_dereg_mr(memory->region.get()), EBUSY);
  const Remote opened = through(window, 0);
  EXPECT_EQ(reach(opened, 100), IBV_WC_SUCCESS);
  window.reset();
  EXPECT_EQ(reach(opened, 100), IBV_WC_REM_ACCESS_ERR);

  const auto domain = own(ibv_alloc_pd(b().device.context()));
  window = own(ibv_alloc_mw(domain.get(), IBV_MW_TYPE_1));
  EXPECT_EQ(ibv_dealloc_pd(domain.get()), EBUSY);
  window.reset();
}

TEST_P(Windows, CannotBeBoundBeyondWhatTheRegionAllows) {
  const auto read_only = b().device.register_memory(memory->bytes(), IBV_ACCESS_MW_BIND);
  const auto unbindable = b().device.register_memory(memory->bytes());
  const std::uint64_t start = memory->remote().address;
  for (const ibv_mw_type kind : {IBV_MW_TYPE_1, IBV_MW_TYPE_2}) {
    for (const ibv_mw_bind_info& wrong :
         {range(1, memory->size()),
          ibv_mw_bind_info{read_only.get(), start, 8, IBV_ACCESS_REMOTE_WRITE},
          ibv_mw_bind_info{unbindable.get(), start, 8, IBV_ACCESS_REMOTE_READ}}) {
      EXPECT_EQ(bind(allocate(kind), wrong), IBV_WC_MW_BIND_ERR);
      EXPECT_EQ(b().qp.state(), IBV_QPS_ERR);
      reconnect();
    }
  }
}

TEST_P(Windows, OfTypeTwoAreBoundOnlyWhileFreeAndFreedByALocalInvalidate) {
  const auto window = allocate(IBV_MW_TYPE_2);
  ASSERT_EQ(bind(window, range(0, 100)), IBV_WC_SUCCESS);
  // A window that is free already stays so.
  for (int twice = 0; twice < 2; ++twice) {
    b().qp.post({.opcode = IBV_WR_LOCAL_INV, .id = 5, .immediate = window->rkey});
    EXPECT_EQ(expect_completion(b().qp->send_cq, 5).opcode, IBV_WC_LOCAL_INV);
  }
  EXPECT_EQ(reach(through(window, 0), 8), IBV_WC_REM_ACCESS_ERR);
  ASSERT_EQ(bind(window, range(page, 100, remote_access | IBV_ACCESS_ZERO_BASED)), IBV_WC_SUCCESS);
  EXPECT_EQ(reach({10, window->rkey}, 90), IBV_WC_SUCCESS);
  EXPECT_TRUE(memory->holds_only(page + 10, 90, 1));
  EXPECT_EQ(bind(window, range(0, 100)), IBV_WC_MW_BIND_ERR);
}

TEST_P(Windows, OfTypeTwoAreClosedByThePeersSendWithInvalidate) {
  const auto window = allocate(IBV_MW_TYPE_2);
  ASSERT_EQ(bind(window, range(0, 100)), IBV_WC_SUCCESS);
  b().qp.receive({b().buffer.segment(0, 3 * page)}, 1);
  fill(a().buffer.bytes(0, 3 * page), 1);
  EXPECT_EQ(a().qp.execute({.opcode = IBV_WR_SEND_WITH_INV,
                            .local = {a().buffer.segment(0, 3 * page)},
                            .immediate = window->rkey}),
            IBV_WC_SUCCESS);
  const ibv_wc arrival = expect_completion(b().qp->recv_cq, 1);
  EXPECT_NE(arrival.wc_flags & IBV_WC_WITH_INV, 0U);
  EXPECT_EQ(arrival.invalidated_rkey, window->rkey);
  EXPECT_TRUE(b().buffer.holds_only(0, 3 * page, 1));
  EXPECT_EQ(reach(through(window, 0), 8), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(Windows, OfTypeOneAndRegionsCannotBeInvalidated) {
  const auto window = allocate(IBV_MW_TYPE_1);
  ASSERT_EQ(bind(window, range(0, 100)), IBV_WC_SUCCESS);
  for (const std::uint32_t key : {window->rkey, b().buffer.region->rkey}) {
    EXPECT_EQ(b().qp.execute({.opcode = IBV_WR_LOCAL_INV, .immediate = key}), IBV_WC_MW_BIND_ERR);
    reconnect();
    b().qp.receive({});
    EXPECT_EQ(a().qp.execute({.opcode = IBV_WR_SEND_WITH_INV, .immediate = key}),
              IBV_WC_REM_ACCESS_ERR);
    reconnect();
  }
  EXPECT_EQ(reach(through(window, 0), 8), IBV_WC_SUCCESS);
}

TEST_P(Windows, OfTypeTwoServeOnlyTheQpThatBoundThem) {
  const auto one = allocate(IBV_MW_TYPE_1), two = allocate(IBV_MW_TYPE_2);
  ASSERT_EQ(bind(one, range(0, 100)), IBV_WC_SUCCESS);
  ASSERT_EQ(bind(two, range(0, 100)), IBV_WC_SUCCESS);
  QueuePair from(a().device), to(b().device);
  connect(from, to);
  const ibv_sge source = a().buffer.segment(0, 8);
  EXPECT_EQ(from.execute({IBV_WR_RDMA_WRITE, {source}, through(one, 0)}), IBV_WC_SUCCESS);
  EXPECT_EQ(from.execute({IBV_WR_RDMA_WRITE, {source}, through(two, 0)}), IBV_WC_REM_ACCESS_ERR);
}

class ReregistrationTest : public ConnectedTest {
 protected:
  void SetUp() override {
    ConnectedTest::SetUp();
    if (IsSkipped()) return;
    if (change(IBV_REREG_MR_CHANGE_ACCESS, {}, full_access) != 0 && errno == EOPNOTSUPP) {
      GTEST_SKIP() << "no re-registration";
    }
    peer->fill(0, 2 * page, 1);
  }

  int change(int what, Bytes bytes, int access = 0, ibv_pd* domain = nullptr) {
    return ibv_rereg_mr(local->buffer.region.get(), what, domain, bytes.data(), bytes.size(),
                        access);
  }

  /// The peer writes two pages.
  ibv_wc_status written_at(Bytes bytes) {
    const Remote where{reinterpret_cast<std::uintptr_t>(bytes.data()), local->buffer.region->rkey};
    return peer->run([where](Side& side) {
      return side.qp.execute({IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 2 * page)}, where});
    });
  }
};

SCENARIO_SUITE(Reregistration, ReregistrationTest, .places = both_places);

TEST_P(Reregistration, MovesARegionToOtherMemory) {
  const Mapping other(4 * page);
  EXPECT_EQ(written_at(local->buffer.bytes()), IBV_WC_SUCCESS);
  ASSERT_EQ(change(IBV_REREG_MR_CHANGE_TRANSLATION, other.bytes(10)), 0);
  EXPECT_EQ(written_at(other.bytes(10)), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(other.bytes(10, 2 * page), 1));
  EXPECT_EQ(written_at(local->buffer.bytes(page)), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(local->buffer.holds_only(0, 2 * page, 1));
  local->buffer.region.reset();
}

TEST_P(Reregistration, TakesAccessAway) {
  ASSERT_EQ(change(IBV_REREG_MR_CHANGE_ACCESS, {}, IBV_ACCESS_REMOTE_READ), 0);
  EXPECT_EQ(written_at(local->buffer.bytes()), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_zero(local->buffer.bytes()));
}

TEST_P(Reregistration, MovesARegionThatHasLostItsWriteAccessToReadOnlyMemory) {
  const Mapping other(page);
  must(::mprotect(other.data(), page, PROT_READ));
  ASSERT_EQ(change(IBV_REREG_MR_CHANGE_ACCESS, {}, IBV_ACCESS_REMOTE_READ), 0);
  EXPECT_EQ(change(IBV_REREG_MR_CHANGE_TRANSLATION, other.bytes()), 0);
  local->buffer.region.reset();
}

TEST_P(Reregistration, MovesARegionToAnotherDomain) {
  const auto other = own(ibv_alloc_pd(local->device.context()));
  ASSERT_EQ(change(IBV_REREG_MR_CHANGE_PD, {}, 0, other.get()), 0);
  EXPECT_EQ(ibv_dealloc_pd(other.get()), EBUSY);
  EXPECT_EQ(written_at(local->buffer.bytes()), IBV_WC_REM_ACCESS_ERR);
  ASSERT_EQ(change(IBV_REREG_MR_CHANGE_PD, {}, 0, local->device.pd()), 0);
}

TEST_P(Reregistration, ThatFailsLeavesTheRegionAsItWas) {
  const auto error_in = [](int result) { return result == IBV_REREG_MR_ERR_CMD ? errno : 0; };
  const Mapping other(page);
  EXPECT_EQ(error_in(change(IBV_REREG_MR_CHANGE_ACCESS, {}, IBV_ACCESS_REMOTE_WRITE)), EINVAL);
  must(::mprotect(other.data(), page, PROT_NONE));
  EXPECT_EQ(error_in(change(IBV_REREG_MR_CHANGE_TRANSLATION, other.bytes())), EFAULT);
  // The region would stay writable.
  must(::mprotect(other.data(), page, PROT_READ));
  EXPECT_EQ(error_in(change(IBV_REREG_MR_CHANGE_TRANSLATION, other.bytes())), EFAULT);
  EXPECT_EQ(written_at(local->buffer.bytes()), IBV_WC_SUCCESS);
  EXPECT_TRUE(local->buffer.holds_only(0, 2 * page, 1));
}

}  // namespace
}  // namespace programs::windows_test
