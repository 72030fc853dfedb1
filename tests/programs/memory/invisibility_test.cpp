// Registering memory does not change how it behaves. Each test is a way in which a program could
// tell, if its pages were moved or replaced.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <fstream>
#include <future>
#include <thread>

#include "programs/support/target.hpp"

namespace programs::invisibility_test {
namespace {

constexpr std::size_t size = 256 * KiB;
constexpr int private_fixed = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;

Owned<ibv_mr> expose_filled(Target& target, Bytes bytes) {
  fill(bytes, 1);
  return target.expose(bytes);
}

/// Runs a check while the region exists, and again on memory whose region has gone.
void while_and_after_registered(const std::function<void(const Mapping&)>& check) {
  for (const bool deregistered : {false, true}) {
    in_child([&] {
      SCOPED_TRACE(deregistered ? "after deregistration" : "while registered");
      Target target;
      const Mapping memory(size);
      auto region = expose_filled(target, memory.bytes());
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

TEST_IN_CHILD(Registration, LosesNoUpdateOfAnotherThreadDuringRegistration) {
  Target target;
  for (int round = 0; round < 30; ++round) {
    Tally tally;
    {
      const std::jthread counter = tally.keep_counting();
      const auto region = target.expose(tally.memory.bytes());
      ASSERT_EQ(target.peer_writes(remote_of(*region) + 8, page - 8, round), IBV_WC_SUCCESS);
      ASSERT_TRUE(holds(tally.memory.bytes(8, page - 8), round));
    }
    tally.expect_nothing_lost();
  }
}

TEST_IN_CHILD(Registration, FailsNoSystemCallOfAnotherThreadDuringRegistration) {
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

TEST_IN_CHILD(Registration, LosesNoWakeUpOfAThreadThatSleepsOnANeighbour) {
  const Device device;
  const Mapping memory(size);
  auto region = device.register_memory(memory.bytes());
  auto& word = *new (memory.data() + 3 * page) std::atomic<int>(0);
  const std::jthread sleeper([&] { word.wait(0); });
  std::this_thread::sleep_for(moment);
  region.reset();
  word = 1;
  word.notify_one();
}

TEST(Registration, LosesNoUpdateOfAThreadThatStartedBeforeDeregistration) {
  for (int trial = 0; trial < 10; ++trial) {
    in_child([] {
      Target target;
      Tally tally;
      auto region = expose_filled(target, tally.memory.bytes());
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

TEST_IN_CHILD(Registration, LosesNoUpdateOfASignalHandler) {
  const Device device;
  static Tally tally;
  std::signal(SIGALRM, [](int) { tally.add_one(); });
  const itimerval often{{0, 200}, {0, 200}}, never{};
  must(::setitimer(ITIMER_REAL, &often, nullptr));
  while (tally.rounds < 200) device.register_memory(tally.memory.bytes());
  must(::setitimer(ITIMER_REAL, &never, nullptr));
  tally.expect_nothing_lost();
}

TEST_IN_CHILD(Registration, LosesNoUpdateThatAPeerMakesThroughAnOverlappingRegion) {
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

TEST(Registration, GivesAForkedChildACopyOfItsOwn) {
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

TEST_IN_CHILD(Registration, KeepsARegionWithTheParentAcrossForkAndSystem) {
  Target target;
  const Mapping memory(size);
  const auto region = expose_filled(target, memory.bytes());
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

TEST(Registration, LetsDontNeedZeroThePages) {
  while_and_after_registered([](const Mapping& memory) {
    must(::madvise(memory.data() + page, 2 * page, MADV_DONTNEED));
    EXPECT_TRUE(holds(memory.bytes(0, page), 2));
    EXPECT_TRUE(is_zero(memory.bytes(page, 2 * page)));
    EXPECT_TRUE(holds(memory.bytes(3 * page), 2, 3 * page));
  });
}

TEST(Registration, LetsPagesBeFreedLazilyAndWrittenAgain) {
  while_and_after_registered([](const Mapping& memory) {
    EXPECT_EQ(::madvise(memory.data(), size, MADV_FREE), 0);
    fill(memory.bytes(), 3);
    EXPECT_TRUE(holds(memory.bytes(), 3));
  });
}

TEST(Registration, LetsMremapGrowTheMemoryWithZeroesOfItsOwn) {
  while_and_after_registered([](const Mapping& memory) {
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

TEST(Registration, LetsReallocGrowABlockThatHasAMappingOfItsOwn) {
  // Above the highest threshold that malloc moves to by itself.
  constexpr std::size_t small = 33 * MiB, large = 50 * MiB;
  for (const bool deregistered : {false, true}) {
    in_child([&] {
      Target target;
      auto* const block = static_cast<std::uint8_t*>(std::malloc(small));
      auto region = expose_filled(target, {block, small});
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

TEST(Registration, KeepsAProtectionThatTheProgramSets) {
  in_child([] {
    Target target;
    const Mapping memory(size);
    auto region = expose_filled(target, memory.bytes());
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

TEST_IN_CHILD(Registration, SparesAThreadsStack) {
  Target target;
  std::async(std::launch::async, exercise_the_stack, std::ref(target)).get();
}

TEST_IN_CHILD(Registration, SparesTheStackOfACoroutineThatRegistersAllOfIt) {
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

TEST(Registration, ForgetsARangeThatIsUnmappedAndReusedBeforeDeregistration) {
  enum class Way { unmap_first, map_over, system_calls };
  for (const Way way : {Way::unmap_first, Way::map_over, Way::system_calls}) {
    for (const bool registered_again : {false, true}) {
      in_child([&] {
        SCOPED_TRACE(testing::Message() << static_cast<int>(way) << ", " << registered_again);
        Target target;
        const Mapping memory(size);
        auto stale = expose_filled(target, memory.bytes());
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

TEST_IN_CHILD(Registration, BringsNoMappingBackWhereTheProgramHasRemovedIt) {
  Target target;
  const Mapping memory(size);
  auto region = expose_filled(target, memory.bytes());
  must(::munmap(memory.data() + page, page));
  region.reset();
  EXPECT_EQ(::msync(memory.data() + page, page, MS_ASYNC), -1);
  EXPECT_TRUE(holds(memory.bytes(2 * page), 1, 2 * page));
}

TEST_IN_CHILD(Registration, ServesAProgramThatRegistersAllTheTimeAndLeavesNothingBehind) {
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
  EXPECT_LE(count_mappings(), mappings + 4);
  EXPECT_EQ(count_descriptors(), descriptors);
}

std::size_t status_in_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoul(line.substr(field.size())) * KiB;
  }
  give_up("no " + field);
}

TEST_IN_CHILD(Locking, AllMemoryLocksTheProgramsPagesAndFillsNoneOfTheAdapters) {
  Target target;
  const Mapping before(4 * MiB);
  target.exercise(before.bytes(0, size));
  if (::mlockall(MCL_CURRENT | MCL_FUTURE) != 0) {
    // The test program alone is larger than an ordinary user's limit.
    EXPECT_EQ(errno, ENOMEM);
    EXPECT_NE(::geteuid(), 0U);
    return;
  }
  const std::size_t resident = status_in_bytes("VmRSS:");
  const Mapping after(4 * MiB);
  Target().exercise(after.bytes(0, size));
  for (const Mapping* mapping : {&before, &after}) {
    std::vector<std::uint8_t> present(mapping->size() / page);
    must(::mincore(mapping->data(), mapping->size(), present.data()));
    EXPECT_EQ(std::ranges::count(present, 0), 0);
    EXPECT_EQ(::madvise(mapping->data(), page, MADV_DONTNEED), -1);
  }
  EXPECT_LT(status_in_bytes("VmRSS:"), resident + 32 * MiB);
  EXPECT_LT(resident, status_in_bytes("VmSize:") - GiB);
}

}  // namespace
}  // namespace programs::invisibility_test
