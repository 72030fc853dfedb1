// Any memory can be registered, and another process reaches it.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "programs/support/target.hpp"

namespace programs::kinds_test {
namespace {

constexpr std::size_t size = 100'001;

/// A file on disk, not in memory, with the pattern of seed 1.
class File {
 public:
  File() : stream_(std::tmpfile(), std::fclose) {
    std::vector<std::uint8_t> bytes(size);
    fill(bytes, 1);
    if (::write(descriptor(), bytes.data(), size) != size) must(-1);
  }

  int descriptor() const { return ::fileno(stream_.get()); }
  testing::AssertionResult has(unsigned seed) const {
    std::vector<std::uint8_t> bytes(size);
    if (::pread(descriptor(), bytes.data(), size, 0) != size) must(-1);
    return holds(bytes, seed);
  }

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> stream_;
};

std::size_t resident_bytes() {
  std::size_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * page;
}

TEST(Memory, OnTheStackIsReached) {
  Target target;
  std::array<std::uint8_t, size> stack{};
  const auto region = target.expose(stack);
  target.exercise(*region, stack);
}

TEST(Memory, InStaticStorageIsReached) {
  static std::array<std::uint8_t, size> zeroed;
  static std::array<std::uint8_t, 10'000> initialised{1};
  Target target;
  target.exercise(zeroed);
  target.exercise(initialised);
}

TEST(Memory, OnTheHeapIsReachedAtAnyAlignmentAndItsNeighboursAreLeftAlone) {
  Target target;
  for (const std::size_t length : {std::size_t{1}, page - 1, page + 1, 5 * page + 3, 200 * KiB}) {
    SCOPED_TRACE(length);
    std::vector<std::uint8_t> block(length + 26);
    target.exercise(Bytes(block).subspan(13, length));
    EXPECT_TRUE(is_zero(Bytes(block).first(13)));
    EXPECT_TRUE(is_zero(Bytes(block).last(13)));
  }
}

TEST(Memory, OfASharedFileMappingWritesThroughToTheFile) {
  Target target;
  const File file;
  const Mapping mapping(size, MAP_SHARED, file.descriptor());
  const auto region = target.expose(mapping.bytes());
  EXPECT_TRUE(target.peer_reads(remote_of(*region), size, 1));
  ASSERT_EQ(target.peer_writes(remote_of(*region), size, 2), IBV_WC_SUCCESS);
  EXPECT_TRUE(file.has(2));
  target.exercise(*region, mapping.bytes());
}

TEST(Memory, OfAPrivateFileMappingLeavesTheFileAloneAndStillFallsBackToIt) {
  Target target;
  const File file;
  const Mapping mapping(size, MAP_PRIVATE, file.descriptor());
  target.exercise(mapping.bytes());
  EXPECT_TRUE(file.has(1));
  must(::madvise(mapping.data(), size, MADV_DONTNEED));
  EXPECT_TRUE(holds(mapping.bytes(), 1));
}

TEST(Memory, OfASystemVSegmentStaysSharedWithItsOtherAttachment) {
  Target target;
  const int segment = ::shmget(IPC_PRIVATE, size, 0600);
  ASSERT_GE(segment, 0);
  const Bytes one(static_cast<std::uint8_t*>(::shmat(segment, nullptr, 0)), size);
  const Bytes other(static_cast<std::uint8_t*>(::shmat(segment, nullptr, 0)), size);
  must(::shmctl(segment, IPC_RMID, nullptr));
  {
    const auto region = target.expose(one);
    ASSERT_EQ(target.peer_writes(remote_of(*region), size, 1), IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(other, 1));
    target.exercise(*region, one);
  }
  must(::shmdt(one.data()));
  must(::shmdt(other.data()));
}

TEST(Memory, ThatIsSharedWithAChildStaysShared) {
  Target target;
  const Mapping mapping(size, MAP_SHARED | MAP_ANONYMOUS);
  const Child sharer([&](const Pipe& parent) {
    parent.await();
    EXPECT_TRUE(holds(mapping.bytes(), 1));
    fill(mapping.bytes(), 2);
    parent.notify();
  });
  const auto region = target.expose(mapping.bytes());
  ASSERT_EQ(target.peer_writes(remote_of(*region), size, 1), IBV_WC_SUCCESS);
  sharer.notify();
  sharer.await();
  EXPECT_TRUE(target.peer_reads(remote_of(*region), size, 2));
}

TEST(Memory, OfSeveralKindsMakesOneRegion) {
  Target target;
  const File file;
  const Mapping mapping(12 * page);
  constexpr int writable = PROT_READ | PROT_WRITE;
  ASSERT_NE(::mmap(mapping.data() + 4 * page, page, writable, MAP_FIXED | MAP_SHARED,
                   file.descriptor(), 0),
            MAP_FAILED);
  target.exercise(mapping.bytes(5, 11 * page));
}

TEST(Memory, InOverlappingRegionsIsOneMemoryWhicheverGoesFirst) {
  Target target;
  const Mapping mapping(20 * page);
  const std::array parts{mapping.bytes(100, 10 * page), mapping.bytes(6 * page + 7, 13 * page),
                         mapping.bytes(8 * page, 64), mapping.bytes()};
  std::array<std::size_t, 4> order{0, 1, 2, 3};
  do {
    std::array<Owned<ibv_mr>, 4> regions;
    for (const std::size_t which : order) regions[which] = target.expose(parts[which]);
    for (std::size_t leaving = 0; leaving < regions.size(); ++leaving) {
      for (std::size_t which = leaving; which < regions.size(); ++which) {
        target.exercise(*regions[which], parts[which]);
      }
      regions[leaving].reset();
    }
  } while (std::ranges::next_permutation(order).found);
}

TEST(Memory, OfManyUntouchedGibibytesCostsNothingAndIsReachedEverywhere) {
  Target target;
  const Mapping mapping(16 * GiB, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
  const std::size_t before = resident_bytes();
  {
    const auto region = target.expose(mapping.bytes());
    for (const std::size_t offset : {std::size_t{0}, GiB - 9, 4 * GiB - 9, 16 * GiB - size}) {
      target.exercise(*region, mapping.bytes(offset, size));
    }
  }
  EXPECT_TRUE(holds(mapping.bytes(4 * GiB - 9, size), 104));
  EXPECT_LT(resident_bytes(), before + 64 * MiB);
}

TEST_IN_CHILD(Memory, IsFaultedInForAProgramThatThenWatchesItWithAUserfaultfd) {
  const auto watcher = static_cast<int>(::syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY));
  if (watcher < 0) GTEST_SKIP() << "there is no userfaultfd here";
  uffdio_api api{.api = UFFD_API, .features = UFFD_FEATURE_SIGBUS};
  must(::ioctl(watcher, UFFDIO_API, &api));
  Target target;
  const Mapping mapping(8 * page);
  const auto region = target.expose(mapping.bytes());
  uffdio_register missing{.range = {reinterpret_cast<std::uintptr_t>(mapping.data()), 8 * page},
                          .mode = UFFDIO_REGISTER_MODE_MISSING};
  must(::ioctl(watcher, UFFDIO_REGISTER, &missing));
  ASSERT_EQ(target.peer_writes(remote_of(*region), 2 * page, 1), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(mapping.bytes(0, 2 * page), 1));
  EXPECT_TRUE(is_zero(mapping.bytes(2 * page)));
}

TEST(Memory, CanBeGivenAnotherAddressForItsPeers) {
  Target target;
  const Mapping mapping(size);
  constexpr std::uint64_t base = 0x7000'0000'0000'0000;
  const auto region =
      own(ibv_reg_mr_iova(target.side.device.pd(), mapping.data(), size, base, full_access));
  ASSERT_EQ(target.peer_writes({base + 10, region->rkey}, size - 10, 1), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(mapping.bytes(10), 1));
  EXPECT_EQ(target.peer_writes(remote_of(*region), 1, 1), IBV_WC_REM_ACCESS_ERR);
}

TEST(Memory, ThatIsReadOnlyCanBeRegisteredOnlyForReading) {
  Target target;
  const Mapping mapping(8 * page);
  fill(mapping.bytes(), 1);
  must(::mprotect(mapping.data() + 7 * page, page, PROT_READ));
  ibv_pd* const pd = target.side.device.pd();
  for (const unsigned access : {unsigned{IBV_ACCESS_LOCAL_WRITE}, full_access}) {
    EXPECT_EQ(error_of(ibv_reg_mr(pd, mapping.data(), 7 * page + 1, access)), EFAULT);
  }
  const auto region = target.expose(mapping.bytes(), IBV_ACCESS_REMOTE_READ);
  EXPECT_TRUE(target.peer_reads(remote_of(*region), mapping.size(), 1));
}

TEST(Memory, ThatIsProtectedAfterRegistrationIsStillReachedByBothEnds) {
  Target target;
  for (const std::size_t length : {std::size_t{100}, size}) {
    const Mapping mapping(length);
    const auto region = target.expose(mapping.bytes());
    must(::mprotect(mapping.data(), length, PROT_NONE));
    ASSERT_EQ(target.peer_writes(remote_of(*region), length, 1), IBV_WC_SUCCESS);
    EXPECT_TRUE(target.peer_reads(remote_of(*region), length, 1));
    const auto execute = [&](ibv_wr_opcode opcode) {
      return target.side.qp.execute(
          {opcode, {segment_of(*region, 0, length)}, target.peer.remote(1)});
    };
    EXPECT_EQ(execute(IBV_WR_RDMA_WRITE), IBV_WC_SUCCESS);
    EXPECT_TRUE(target.peer.holds(1, length, 1));
    target.peer.fill(1, length, 2);
    EXPECT_EQ(execute(IBV_WR_RDMA_READ), IBV_WC_SUCCESS);
    must(::mprotect(mapping.data(), length, PROT_READ));
    EXPECT_TRUE(holds(mapping.bytes(), 2));
  }
}

TEST(Memory, ThatIsUnmappedOrInaccessibleIsABadAddress) {
  const Device device;
  const Mapping mapping(8 * page);
  fill(mapping.bytes(), 1);
  const auto error_for = [&](void* start, std::size_t length) {
    return error_of(ibv_reg_mr(device.pd(), start, length, 0));
  };
  must(::mprotect(mapping.data() + 6 * page, page, PROT_NONE));
  EXPECT_EQ(error_for(mapping.data() + 4 * page, 4 * page), EFAULT);
  must(::munmap(mapping.data() + 3 * page, page));
  EXPECT_EQ(error_for(mapping.data(), 3 * page + 1), EFAULT);
  EXPECT_EQ(error_for(mapping.data() + 4 * page - 1, 2), EFAULT);
  EXPECT_EQ(error_for(mapping.data(), 5 * page), EFAULT);
  EXPECT_EQ(error_for(nullptr, page), EFAULT);
  EXPECT_EQ(error_for(mapping.data(), SIZE_MAX), EINVAL);
  EXPECT_TRUE(holds(mapping.bytes(0, 3 * page), 1));
}

TEST(Memory, BeyondTheEndOfAMappedFileIsABadAddress) {
  const Device device;
  const File file;
  const Mapping mapping(size + 2 * page, MAP_SHARED, file.descriptor());
  EXPECT_EQ(error_of(ibv_reg_mr(device.pd(), mapping.data(), mapping.size(), full_access)), EFAULT);
}

}  // namespace
}  // namespace programs::kinds_test
