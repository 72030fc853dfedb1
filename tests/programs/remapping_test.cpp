// Registration may move pages onto shared memory. Each test here is a way in which a program could
// tell, if that were done naively.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "programs/support/target.hpp"

namespace programs::remapping_test {
namespace {

constexpr std::size_t size = 256 * KiB;
constexpr int private_fixed = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;

/// Fills and registers, and makes sure that the hazard is real: that the whole pages have moved.
Owned<ibv_mr> expose_remapped(Target& target, Bytes bytes, Caller caller = Caller::current()) {
  const testing::ScopedTrace trace(caller.file_name(), static_cast<int>(caller.line()), "here");
  fill(bytes, 1);
  auto region = target.expose(bytes);
  const auto start = reinterpret_cast<std::size_t>(bytes.data());
  const std::size_t whole_pages = (start + bytes.size()) / page - (start + page - 1) / page;
  EXPECT_EQ(remapped(bytes), fast_path_is_on() ? whole_pages * page : 0);
  EXPECT_TRUE(holds(bytes, 1));
  return region;
}

/// Runs a check while the region exists, and again on memory whose region has gone.
void while_and_after_registered(const std::function<void(const Mapping&)>& check) {
  for (const bool deregistered : {false, true}) {
    in_child([&] {
      SCOPED_TRACE(deregistered ? "after deregistration" : "while registered");
      Target target;
      const Mapping memory(size);
      auto region = expose_remapped(target, memory.bytes());
      ASSERT_EQ(target.peer_writes(remote_of(*region), size, 2), IBV_WC_SUCCESS);
      if (deregistered) region.reset();
      check(memory);
    });
  }
}

/// Counts in every page of some memory, so that a lost update shows.
struct Tally {
  void add_one() {
    for (std::size_t at = 0; at < size; at += page) std::atomic_ref(memory.word(at)).fetch_add(1);
    ++rounds;
  }
  void expect_nothing_lost() const {
    for (std::size_t at = 0; at < size; at += page) ASSERT_EQ(memory.word(at), rounds.load());
  }
  std::jthread keep_counting() {
    std::jthread counter([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) add_one();
    });
    EXPECT_TRUE(eventually([this] { return rounds > 0; }));
    return counter;
  }

  Mapping memory{size};
  std::atomic<std::uint64_t> rounds = 0;
};

TEST_IN_CHILD(Remapping, TakesWholePagesOnlyAndKeepsTheirContentsBothWays) {
  Target target;
  const Mapping memory(size);
  const Bytes part = memory.bytes(100, size - 200);
  auto region = expose_remapped(target, part);
  EXPECT_EQ(remapped(memory.bytes(0, page)) + remapped(memory.bytes(size - page)), 0U);
  target.exercise(*region, part);
  ASSERT_EQ(target.peer_writes(remote_of(*region), part.size(), 2), IBV_WC_SUCCESS);
  region.reset();
  EXPECT_TRUE(holds(part, 2));
}

/// Whether this process may make other threads wait at a page: all that they do, or with
/// UFFD_USER_MODE_ONLY only their own instructions.
bool can_hold_threads(int flags) {
  const long faults = ::prctl(PR_GET_SECCOMP) == 0 ? ::syscall(SYS_userfaultfd, flags) : -1;
  return faults >= 0 && ::close(static_cast<int>(faults)) == 0 && fast_path_is_on();
}

TEST_IN_CHILD(Remapping, LosesNoUpdateOfAnotherThreadDuringRegistration) {
  Target target;
  for (int round = 0; round < 30; ++round) {
    Tally tally;
    {
      const std::jthread counter = tally.keep_counting();
      const auto region = target.expose(tally.memory.bytes());
      if (!can_hold_threads(0)) {
        ASSERT_EQ(remapped(tally.memory.bytes()), 0U);
      }
      ASSERT_EQ(target.peer_writes(remote_of(*region) + 8, page - 8, round), IBV_WC_SUCCESS);
      ASSERT_TRUE(holds(tally.memory.bytes(8, page - 8), round));
    }
    tally.expect_nothing_lost();
  }
}

TEST_IN_CHILD(Remapping, FailsNoSystemCallOfAnotherThreadDuringRegistration) {
  Target target;
  const int zeroes = ::open("/dev/zero", O_RDONLY);
  for (int round = 0; round < 30; ++round) {
    const Mapping memory(size);
    fill(memory.bytes(), 1);
    const std::jthread reader([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) ASSERT_EQ(::read(zeroes, memory.data(), size), size);
    });
    target.expose(memory.bytes());
  }
}

TEST_IN_CHILD(Remapping, TakesUntouchedPagesWhileAnotherThreadSleeps) {
  if (!can_hold_threads(UFFD_USER_MODE_ONLY)) return;
  Target target;
  std::promise<void> done;
  const std::jthread sleeper([finished = done.get_future()] { finished.wait(); });
  // Until the thread has fallen asleep.
  EXPECT_TRUE(eventually([&] {
    // The first page keeps the rest from joining a stack that lies below it.
    const Mapping memory(page + size);
    must(::mprotect(memory.data(), page, PROT_READ));
    const Bytes fresh = memory.bytes(page);
    const auto region = target.expose(fresh);
    if (remapped(fresh) != size) return false;
    EXPECT_TRUE(is_zero(fresh));
    target.exercise(*region, fresh);
    return true;
  }));
  done.set_value();
}

TEST(Remapping, LosesNoUpdateOfAThreadThatStartedBeforeDeregistration) {
  for (int trial = 0; trial < 10; ++trial) {
    in_child([] {
      Target target;
      Tally tally;
      auto region = expose_remapped(target, tally.memory.bytes());
      std::ranges::fill(tally.memory.bytes(), 0);
      {
        const std::jthread counter = tally.keep_counting();
        region.reset();
      }
      tally.expect_nothing_lost();
      in_child([&] { fill(tally.memory.bytes(), 2); });
      tally.expect_nothing_lost();
      must(::madvise(tally.memory.data(), size, MADV_DONTNEED));
      EXPECT_TRUE(is_zero(tally.memory.bytes()));
    });
  }
}

TEST_IN_CHILD(Remapping, LosesNoUpdateOfASignalHandler) {
  const Device device;
  static Tally tally;
  std::signal(SIGALRM, [](int) { tally.add_one(); });
  const itimerval often{{0, 200}, {0, 200}}, never{};
  must(::setitimer(ITIMER_REAL, &often, nullptr));
  while (tally.rounds < 200) device.register_memory(tally.memory.bytes());
  must(::setitimer(ITIMER_REAL, &never, nullptr));
  tally.expect_nothing_lost();
}

TEST_IN_CHILD(Remapping, LosesNoUpdateThatAPeerMakesThroughAnOverlappingRegion) {
  Side side;
  const Mapping memory(size);
  const auto small = side.device.register_memory(memory.bytes(page, 16));
  const Child adder([&, address = side.qp.address(), word = remote_of(*small)](const Pipe& parent) {
    Side far;
    far.qp.connect(address);
    parent.send(far.qp.address());
    parent.await();
    std::uint64_t added = 0;
    for (; !readable(parent.descriptor, 0ms); ++added) {
      const ibv_sge value = far.buffer.segment(0, 8);
      ASSERT_EQ(far.qp.execute({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                .local = {value},
                                .remote = word,
                                .compare_or_add = 1}),
                IBV_WC_SUCCESS);
      ASSERT_EQ(far.buffer.word(), added);
    }
    parent.send(added);
  });
  side.qp.connect(adder.receive<QpAddress>());
  adder.notify();
  ASSERT_TRUE(eventually([&] { return std::atomic_ref(memory.word(page)).load() > 0; }));
  for (int round = 0; round < 200; ++round) side.device.register_memory(memory.bytes());
  adder.notify();
  const auto added = adder.receive<std::uint64_t>();
  EXPECT_EQ(memory.word(page), added);
}

TEST(Remapping, GivesAForkedChildACopyOfItsOwn) {
  while_and_after_registered([](const Mapping& memory) {
    const Child child([&](const Pipe& parent) {
      parent.await();
      EXPECT_TRUE(holds(memory.bytes(), 2));
      fill(memory.bytes(), 4);
      parent.notify();
    });
    fill(memory.bytes(), 3);
    child.notify();
    child.await();
    EXPECT_TRUE(holds(memory.bytes(), 3));
  });
}

TEST_IN_CHILD(Remapping, KeepsARegionWithTheParentAcrossForkAndSystem) {
  Target target;
  const Mapping memory(size);
  const auto region = expose_remapped(target, memory.bytes());
  Child child([&](const Pipe& parent) {
    parent.await();
    EXPECT_TRUE(holds(memory.bytes(), 1));
    // The same addresses, in a process that is now a target of its own.
    Target().exercise(memory.bytes());
  });
  ASSERT_EQ(target.peer_writes(remote_of(*region), size, 2), IBV_WC_SUCCESS);
  child.notify();
  child.join();
  EXPECT_EQ(std::system("exit 0"), 0);
  EXPECT_TRUE(holds(memory.bytes(), 2));
  target.exercise(*region, memory.bytes());
}

TEST(Remapping, LetsDontNeedZeroThePages) {
  while_and_after_registered([](const Mapping& memory) {
    must(::madvise(memory.data() + page, 2 * page, MADV_DONTNEED));
    EXPECT_TRUE(holds(memory.bytes(0, page), 2));
    EXPECT_TRUE(is_zero(memory.bytes(page, 2 * page)));
    EXPECT_TRUE(holds(memory.bytes(3 * page), 2, 3 * page));
  });
}

TEST(Remapping, LetsPagesBeFreedLazilyAndWrittenAgain) {
  while_and_after_registered([](const Mapping& memory) {
    EXPECT_EQ(::madvise(memory.data(), size, MADV_FREE), 0);
    fill(memory.bytes(), 3);
    EXPECT_TRUE(holds(memory.bytes(), 3));
  });
}

TEST(Remapping, LetsMremapGrowTheMemoryWithZeroesOfItsOwn) {
  while_and_after_registered([](const Mapping& memory) {
    // A naive shared mapping would grow into the second half.
    const Mapping destination(size);
    ASSERT_EQ(
        ::mremap(memory.data(), size / 2, size, MREMAP_MAYMOVE | MREMAP_FIXED, destination.data()),
        destination.data());
    EXPECT_TRUE(holds(destination.bytes(0, size / 2), 2));
    EXPECT_TRUE(is_zero(destination.bytes(size / 2)));
    fill(destination.bytes(), 3);
    EXPECT_TRUE(holds(memory.bytes(size / 2), 2, size / 2));
  });
}

TEST(Remapping, LetsReallocGrowABlockThatHasAMappingOfItsOwn) {
  // Above the highest threshold that malloc moves to by itself.
  constexpr std::size_t small = 33 * MiB, large = 50 * MiB;
  for (const bool deregistered : {false, true}) {
    in_child([&] {
      Target target;
      auto* const block = static_cast<std::uint8_t*>(std::malloc(small));
      auto region = expose_remapped(target, {block, small});
      if (deregistered) region.reset();
      const Bytes grown(static_cast<std::uint8_t*>(std::realloc(block, large)), large);
      fill(grown.subspan(small), 1, small);
      region.reset();
      EXPECT_TRUE(holds(grown, 1));
      target.exercise(grown.subspan(small - page, 2 * page));
      std::free(grown.data());
    });
  }
}

TEST(Remapping, KeepsAProtectionThatTheProgramSets) {
  in_child([] {
    Target target;
    const Mapping memory(size);
    auto region = expose_remapped(target, memory.bytes());
    must(::mprotect(memory.data(), page, PROT_READ));
    region.reset();
    EXPECT_EQ(::getentropy(memory.data(), 1), -1);
    EXPECT_EQ(errno, EFAULT);
    EXPECT_TRUE(holds(memory.bytes(), 1));
  });
}

void exercise_the_stack(Target& target) {
  std::array<std::uint8_t, 64 * KiB> stack{};
  target.exercise(stack);
}

TEST_IN_CHILD(Remapping, SparesAThreadsStack) {
  Target target;
  std::async(std::launch::async, exercise_the_stack, std::ref(target)).get();
}

TEST_IN_CHILD(Remapping, SparesTheStackOfACoroutineThatRegistersAllOfIt) {
  static Target target;
  static const Mapping stack(MiB);
  ucontext_t caller{}, coroutine{};
  must(::getcontext(&coroutine));
  coroutine.uc_stack = {.ss_sp = stack.data(), .ss_size = stack.size()};
  coroutine.uc_link = &caller;
  const auto body = [] {
    const auto region = target.expose(stack.bytes());
    target.exercise(*region, stack.bytes(0, size));
    exercise_the_stack(target);
  };
  ::makecontext(&coroutine, body, 0);
  must(::swapcontext(&caller, &coroutine));
}

TEST(Remapping, ForgetsARangeThatIsUnmappedAndReusedBeforeDeregistration) {
  enum class Way { unmap_first, map_over, system_calls };
  for (const Way way : {Way::unmap_first, Way::map_over, Way::system_calls}) {
    for (const bool registered_again : {false, true}) {
      in_child([&] {
        SCOPED_TRACE(testing::Message() << static_cast<int>(way) << ", " << registered_again);
        Target target;
        const Mapping memory(size);
        auto stale = expose_remapped(target, memory.bytes());
        if (way == Way::unmap_first) must(::munmap(memory.data(), size));
        if (way == Way::system_calls) {
          ::syscall(SYS_mmap, memory.data(), size, PROT_READ | PROT_WRITE, private_fixed, -1, 0);
        } else {
          ASSERT_EQ(::mmap(memory.data(), size, PROT_READ | PROT_WRITE, private_fixed, -1, 0),
                    memory.data());
        }
        Owned<ibv_mr> fresh;
        if (registered_again) fresh = target.expose(memory.bytes());
        EXPECT_TRUE(is_zero(memory.bytes()));
        if (fresh) target.exercise(*fresh, memory.bytes());
        fill(memory.bytes(), 2);
        in_child([&] { EXPECT_TRUE(holds(memory.bytes(), 2)); });
        stale.reset();
        EXPECT_TRUE(holds(memory.bytes(), 2));
        if (fresh) target.exercise(*fresh, memory.bytes());
      });
    }
  }
}

TEST_IN_CHILD(Remapping, BringsNoMappingBackWhereTheProgramHasRemovedIt) {
  Target target;
  const Mapping memory(size);
  auto region = expose_remapped(target, memory.bytes());
  must(::munmap(memory.data() + page, page));
  region.reset();
  EXPECT_EQ(::msync(memory.data() + page, page, MS_ASYNC), -1);
  EXPECT_TRUE(holds(memory.bytes(2 * page), 1, 2 * page));
}

TEST_IN_CHILD(Remapping, ServesAProgramThatRegistersAllTheTimeAndLeavesNothingBehind) {
  Target target;
  const auto rounds = [&](unsigned count) {
    for (unsigned round = 0; round < count; ++round) {
      std::vector<std::uint8_t> block(1 + round * 7919 % size);
      auto region = target.expose(block);
      ASSERT_EQ(target.peer_writes(remote_of(*region), block.size(), round), IBV_WC_SUCCESS);
      region.reset();
      ASSERT_TRUE(holds(block, round));
    }
  };
  rounds(50);
  const std::size_t mappings = count_mappings(), descriptors = count_descriptors();
  rounds(1000);
  EXPECT_LE(count_mappings(), mappings + 64);
  EXPECT_EQ(count_descriptors(), descriptors);
}

}  // namespace
}  // namespace programs::remapping_test
