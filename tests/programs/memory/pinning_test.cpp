// A key follows its pages, as it does where they are pinned.
#include <fcntl.h>
#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <thread>

#include "programs/support/target.hpp"
#include "programs/support/transcript.hpp"

namespace programs::pinning_test {
namespace {

constexpr std::size_t size = 64 * KiB;
constexpr int read_write = PROT_READ | PROT_WRITE;
constexpr int private_fixed = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;

void map_over(Bytes bytes) {
  ASSERT_EQ(::mmap(bytes.data(), bytes.size(), read_write, private_fixed, -1, 0), bytes.data());
}

/// Each leaves zeroed private pages in the range.
struct Discard {
  const char* words;
  void (*apply)(Bytes);
};
const std::array<Discard, 5> discards{{
    {"was unmapped",
     [](Bytes bytes) {
       must(::munmap(bytes.data(), bytes.size()));
       map_over(bytes);
     }},
    {"was unmapped",
     [](Bytes bytes) {
       must(static_cast<int>(::syscall(SYS_munmap, bytes.data(), bytes.size())));
       map_over(bytes);
     }},
    {"MAP_FIXED", map_over},
    {"MAP_FIXED",
     [](Bytes bytes) {
       void* other = ::mmap(nullptr, bytes.size(), read_write, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
       ASSERT_EQ(
           ::mremap(other, bytes.size(), bytes.size(), MREMAP_MAYMOVE | MREMAP_FIXED, bytes.data()),
           bytes.data());
     }},
    {"MADV_DONTNEED",
     [](Bytes bytes) { must(::madvise(bytes.data(), bytes.size(), MADV_DONTNEED)); }},
}};

TEST(AKey, KeepsThePagesThatAreDiscardedUnderItAndSaysSoWhenItIsUsed) {
  for (const Discard& discard : discards) {
    in_child([&] {
      SCOPED_TRACE(discard.words);
      start_transcript();
      Target target;
      const Mapping memory(size);
      fill(memory.bytes(), 1);
      auto region = target.expose(memory.bytes(100));
      const Bytes gone = memory.bytes(2 * page, 3 * page);
      discard.apply(gone);
      EXPECT_TRUE(is_zero(gone));
      fill(gone, 2);
      EXPECT_EQ(times_told(), 0U);

      ASSERT_EQ(target.side.qp.execute({IBV_WR_RDMA_WRITE,
                                        {segment_of(*region, page - 100, size - page)},
                                        target.peer.remote(page)}),
                IBV_WC_SUCCESS);
      EXPECT_TRUE(target.peer.run(
          [](Side& far) { return bool{holds(far.buffer.bytes(page, size - page), 1, page)}; }));
      expect_told({"lkey " + hex(region->lkey), discard.words, "keeps the pages"});

      ASSERT_EQ(target.peer_writes(remote_of(*region), size - 100, 3), IBV_WC_SUCCESS);
      EXPECT_TRUE(holds(gone, 2));
      EXPECT_TRUE(holds(memory.bytes(100, 2 * page - 100), 3));
      EXPECT_TRUE(holds(memory.bytes(5 * page), 3, 5 * page - 100));
      EXPECT_TRUE(target.peer_reads(remote_of(*region), size - 100, 3));
      target.exercise(gone);
    });
  }
}

TEST_IN_CHILD(AKey, SharesDiscardedPagesWithOtherKeysAndTheLastFreesThem) {
  start_transcript();
  Target target;
  const Mapping memory(size);
  auto first = target.expose(memory.bytes());
  auto second = target.expose(memory.bytes(0, size / 2));
  target.exercise(*first, memory.bytes());
  const std::size_t mappings = count_mappings("5f0000");
  map_over(memory.bytes());
  ASSERT_EQ(target.peer_writes(remote_of(*first), size, 1), IBV_WC_SUCCESS);
  first.reset();
  EXPECT_TRUE(target.peer_reads(remote_of(*second), size / 2, 1));
  EXPECT_EQ(count_mappings("5f0000"), mappings + 1);
  second.reset();
  EXPECT_EQ(count_mappings("5f0000"), mappings);
  EXPECT_TRUE(is_zero(memory.bytes()));
}

TEST_IN_CHILD(AKey, LosesNothingToACallThatFails) {
  start_transcript();
  Target target;
  const Mapping memory(size);
  fill(memory.bytes(), 1);
  const auto region = target.expose(memory.bytes());
  EXPECT_EQ(::mmap(memory.data(), size, read_write, MAP_SHARED | MAP_FIXED, 999, 0), MAP_FAILED);
  EXPECT_EQ(errno, EBADF);
  EXPECT_EQ(::munmap(memory.data() + 1, page), -1);
  EXPECT_EQ(::mremap(memory.data(), size, page, MREMAP_FIXED, memory.data() + size), MAP_FAILED);
  must(::mlock(memory.data(), page));
  EXPECT_EQ(::madvise(memory.data(), size, MADV_DONTNEED), -1);
  EXPECT_EQ(errno, EINVAL);
  EXPECT_TRUE(holds(memory.bytes(), 1));
  target.exercise(*region, memory.bytes());
  EXPECT_EQ(times_told(), 0U);
}

TEST_IN_CHILD(AKey, ReachesItsPagesWhereMremapHasMovedThem) {
  start_transcript();
  Target target;
  const Mapping memory(size), elsewhere(size);
  const auto region = target.expose(memory.bytes());
  ASSERT_EQ(::mremap(memory.data() + size / 2, size / 2, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                     elsewhere.data()),
            elsewhere.data());
  map_over(memory.bytes(size / 2));
  ASSERT_EQ(target.peer_writes(remote_of(*region), size, 1), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(memory.bytes(0, size / 2), 1));
  EXPECT_TRUE(holds(elsewhere.bytes(0, size / 2), 1, size / 2));
  EXPECT_TRUE(is_zero(memory.bytes(size / 2)));
  EXPECT_TRUE(is_zero(elsewhere.bytes(size / 2)));
  ASSERT_EQ(target.side.qp.execute(
                {IBV_WR_RDMA_WRITE, {segment_of(*region, 0, size)}, target.peer.remote()}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(target.peer.holds(0, size, 1));
  EXPECT_EQ(times_told(), 0U);
}

TEST_IN_CHILD(AKey, ReachesWhatIsAllocatedWhereABlockWasFreed) {
  Target target;
  constexpr std::size_t length = 600;
  auto* const block = static_cast<std::uint8_t*>(std::malloc(length));
  const auto region = target.expose({block, length});
  // With room in its cache of this size, malloc hands the same block out again.
  std::array<std::vector<char>, 8> drained;
  for (std::vector<char>& each : drained) each.resize(length);
  std::free(block);
  const Bytes again(static_cast<std::uint8_t*>(std::malloc(length)), length);
  ASSERT_EQ(again.data(), region->addr);
  target.exercise(*region, again);
  std::free(again.data());
}

/// Large enough for glibc to give it a mapping of its own, whatever it has learnt.
constexpr std::size_t large = 40 * MiB;

Bytes start_of(void* block) { return {static_cast<std::uint8_t*>(block), size}; }

std::uint8_t* pointer_to_page(Bytes bytes) {
  return bytes.data() - reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
}

TEST_IN_CHILD(AKey, KeepsThePagesOfALargeBlockThatIsFreed) {
  start_transcript();
  for (const std::size_t alignment : {std::size_t{16}, page, MiB}) {
    Target target;
    const Bytes freed = start_of(std::aligned_alloc(alignment, large));
    fill(freed, 1);
    const auto region = target.expose(freed);
    std::free(freed.data());
    EXPECT_EQ(::msync(pointer_to_page(freed), page, MS_ASYNC), -1);
    ASSERT_EQ(target.side.qp.execute(
                  {IBV_WR_RDMA_WRITE, {segment_of(*region, 0, size)}, target.peer.remote()}),
              IBV_WC_SUCCESS);
    EXPECT_TRUE(target.peer.holds(0, size, 1));

    const Bytes next = start_of(std::aligned_alloc(alignment, large));
    ASSERT_EQ(target.peer_writes(remote_of(*region), size, 2), IBV_WC_SUCCESS);
    EXPECT_TRUE(target.peer_reads(remote_of(*region), size, 2));
    EXPECT_TRUE(is_zero(next));
    std::free(next.data());
  }
  expect_told({"was unmapped", "keeps the pages"});
}

TEST_IN_CHILD(AKey, FollowsALargeBlockThatReallocMovesAndLosesWhatThatCutsOff) {
  start_transcript();
  Target target;
  const Bytes first = start_of(std::malloc(large));
  const auto region = target.expose({first.data(), large});
  // So that it cannot grow in place, unless something else lies there already.
  static_cast<void>(::mmap(pointer_to_page(first) + large + page, page, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
  const Bytes grown = start_of(std::realloc(first.data(), 2 * large));
  ASSERT_NE(grown.data(), region->addr);
  ASSERT_EQ(target.peer_writes(remote_of(*region), size, 1), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(grown, 1));

  const Bytes cut = start_of(std::realloc(grown.data(), large / 2));
  ASSERT_EQ(target.peer_writes(remote_of(*region), size, 2), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(cut, 2));
  EXPECT_EQ(times_told(), 0U);
  const Bytes regrown = start_of(std::realloc(cut.data(), large));
  EXPECT_EQ(target.peer_writes(remote_of(*region) + (large - size), size, 3),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_zero({regrown.data() + large - size, size}));
  std::free(regrown.data());
}

TEST(AKey, FailsWhileTheHeapIsTrimmedBelowItAndReachesWhatIsAllocatedThereLater) {
  for (const bool by_free : {true, false}) {
    in_child([&] {
      start_transcript();
      Target target;
      const Pair pair;
      ::mallopt(M_MMAP_MAX, 0);
      ::mallopt(M_TRIM_THRESHOLD, by_free ? 0 : 4 * large);
      // The provider's own structs must not come to lie above the block.
      std::vector<char> room(size);
      auto* const block = static_cast<std::uint8_t*>(std::malloc(large));
      room = std::vector<char>();
      const Bytes middle(block + large / 2, size);
      const auto region = target.expose(middle);
      const auto own = pair.a.device.register_memory(middle);
      std::free(block);
      if (!by_free) ::malloc_trim(0);
      ASSERT_LT(::sbrk(0), region->addr);
      EXPECT_EQ(pair.a.qp.execute(
                    {IBV_WR_RDMA_WRITE, {segment_of(*own, 0, size)}, pair.b.buffer.remote()}),
                IBV_WC_LOC_PROT_ERR);
      expect_told({"has unmapped"});

      const std::vector<char> next(large);
      target.exercise(*region, middle);
    });
  }
}

TEST_IN_CHILD(AKey, KeepsASystemVSegmentThatIsDetached) {
  start_transcript();
  Target target;
  const int segment = ::shmget(IPC_PRIVATE, size, 0600);
  const Bytes one(static_cast<std::uint8_t*>(::shmat(segment, nullptr, 0)), size);
  const Bytes other(static_cast<std::uint8_t*>(::shmat(segment, nullptr, 0)), size);
  must(::shmctl(segment, IPC_RMID, nullptr));
  const auto region = target.expose(one);
  shmid_ds status{};
  must(::shmctl(segment, IPC_STAT, &status));
  EXPECT_EQ(status.shm_nattch, 2U);
  must(::shmdt(one.data()));
  ASSERT_EQ(target.peer_writes(remote_of(*region), size, 1), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(other, 1));
}

TEST(AKey, WorksWithinOneProcessWhateverProtectionItsPagesGet) {
  for (const int flags : {MAP_PRIVATE, MAP_SHARED}) {
    for (const int protection : {PROT_NONE, PROT_READ}) {
      const Pair pair;
      const Mapping memory(size, flags | MAP_ANONYMOUS);
      const auto region = pair.b.device.register_memory(memory.bytes());
      const auto execute = [&](ibv_wr_opcode opcode, std::size_t at, std::size_t length) {
        return pair.a.qp.execute({.opcode = opcode,
                                  .local = {pair.a.buffer.segment(at, length)},
                                  .remote = remote_of(*region),
                                  .compare_or_add = 1});
      };
      ASSERT_EQ(execute(IBV_WR_RDMA_WRITE, 0, size), IBV_WC_SUCCESS);
      must(::mprotect(memory.data(), size, protection));
      fill(pair.a.buffer.bytes(0, size), 1);
      ASSERT_EQ(execute(IBV_WR_RDMA_WRITE, 0, size), IBV_WC_SUCCESS);
      ASSERT_EQ(execute(IBV_WR_RDMA_READ, size, size), IBV_WC_SUCCESS);
      EXPECT_TRUE(holds(pair.a.buffer.bytes(size, size), 1));
      ASSERT_EQ(execute(IBV_WR_ATOMIC_FETCH_AND_ADD, size, 8), IBV_WC_SUCCESS);
      must(::mprotect(memory.data(), size, PROT_READ));
      EXPECT_EQ(memory.word(), pair.a.buffer.word() + 1);
      EXPECT_TRUE(holds(memory.bytes(8), 1, 8));
    }
  }
}

/// The writer is stopped at random, mostly as it returns from the call that copies.
TEST(AStoppedProcess, ThatWasWritingHoldsUpNoChangeOfMappingsAndNeverTouchesTheNewPages) {
  in_child([] {
    start_transcript();
    Side side;
    const Child writer([address = side.qp.address()](const Pipe& parent) {
      Side far;
      far.qp.connect(address);
      parent.send(far.qp.address());
      fill(far.buffer.bytes(), 1);
      for (Remote to; (to = parent.receive<Remote>()).key != 0; parent.notify()) {
        for (unsigned count = 1; count % 64 != 0 || !readable(parent.descriptor, 0ms); ++count) {
          ASSERT_EQ(far.qp.execute({IBV_WR_RDMA_WRITE, {far.buffer.segment(0, 2 * page)}, to}),
                    IBV_WC_SUCCESS);
        }
        parent.await();
      }
    });
    side.qp.connect(writer.receive<QpAddress>());
    for (unsigned round = 0; round < 60; ++round) {
      const Mapping memory(2 * page);
      const auto region = side.device.register_memory(memory.bytes());
      writer.send(remote_of(*region));
      ASSERT_TRUE(eventually([&] { return std::atomic_ref(memory.word()).load() != 0; }));
      if (round % 2 == 0) writer.stop();
      discards[round / 2 % discards.size()].apply(memory.bytes());
      writer.resume();
      writer.notify();
      writer.await();
      ASSERT_TRUE(is_zero(memory.bytes())) << round;
    }
    writer.send(Remote{});
  });
}

TEST_IN_CHILD(AKey, ThatAnotherThreadUsesNeverTouchesWhatReplacesItsPages) {
  start_transcript();
  const Pair pair;
  fill(pair.a.buffer.bytes(), 1);
  for (unsigned round = 0; round < 25; ++round) {
    const Mapping memory(size);
    const auto region = pair.b.device.register_memory(memory.bytes());
    {
      const std::jthread writer([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          ASSERT_EQ(pair.a.qp.execute(
                        {IBV_WR_RDMA_WRITE, {pair.a.buffer.segment(0, size)}, remote_of(*region)}),
                    IBV_WC_SUCCESS);
        }
      });
      ASSERT_TRUE(eventually([&] { return std::atomic_ref(memory.word()).load() != 0; }));
      discards[round % discards.size()].apply(memory.bytes());
    }
    ASSERT_TRUE(is_zero(memory.bytes())) << round;
  }
}

TEST_IN_CHILD(MemoryWithoutPages, IsRefusedForWhatItIs) {
  start_transcript();
  const Device device;
  const auto refused = [&](const Mapping& mapping) {
    EXPECT_EQ(error_of(ibv_reg_mr(device.pd(), mapping.data(), size, full_access)), EFAULT);
  };
  const int file = ::memfd_create("empty", 0);
  const Mapping reserved(size);
  must(::mprotect(reserved.data(), size, PROT_NONE));
  refused(reserved);
  expect_told({"PROT_NONE"});

  refused(Mapping(size, MAP_SHARED, file));
  expect_told({"beyond the end of its file"});

  // As in a process that has loaded CUDA, which reserves a GPU's addresses in just this way.
  const std::string folder = testing::TempDir() + "gpu-" + std::to_string(::getpid());
  must(::mkdir(folder.c_str(), 0700));
  const Mapping driver(page, MAP_PRIVATE,
                       ::open((folder + "/libcuda.so.1").c_str(), O_CREAT | O_RDWR, 0600));
  refused(reserved);
  must(::unlink((folder + "/libcuda.so.1").c_str()));
  must(::rmdir(folder.c_str()));
  expect_told({"GPU memory", "cudaHostAlloc"});
  EXPECT_EQ(transcript().find("read-only"), std::string::npos);
}

}  // namespace
}  // namespace programs::pinning_test
