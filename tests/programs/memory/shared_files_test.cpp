// Peers map the shared files that regions lie in, and nobody notices.
#include <fcntl.h>

#include <atomic>
#include <csetjmp>
#include <csignal>

#include "programs/support/target.hpp"
#include "programs/support/transcript.hpp"

namespace programs::shared_files_test {
namespace {

constexpr std::size_t size = 128 * KiB;

int make_file(const char* name, unsigned flags = 0) {
  const int file = ::memfd_create(name, flags);
  must(::ftruncate(file, size));
  return file;
}

std::size_t peers_mappings(Target& target, const std::string& name) {
  return count_mappings(name, target.peer.process().pid());
}

void let_peer_poll(Target& target) {
  target.peer.run([](Side& far) { EXPECT_TRUE(stays_empty(far.qp->send_cq, 1ms)); });
}

TEST_IN_CHILD(ASharedFile, IsMappedByPeersForAsLongAsItIsRegistered) {
  Target target;
  const std::string name = "softhca-test-" + std::to_string(::getpid());
  for (const bool named : {false, true}) {
    const int file =
        named ? ::shm_open(name.c_str(), O_CREAT | O_RDWR, 0600) : make_file(name.c_str());
    must(::ftruncate(file, size));
    const Mapping memory(size, MAP_SHARED, file);
    if (named) ::close(file);
    auto first = target.expose(memory.bytes(7, 3 * page));
    auto second = target.expose(memory.bytes(page + 1));
    if (named) must(::shm_unlink(name.c_str()));
    target.exercise(*first, memory.bytes(7, 3 * page));
    first.reset();
    target.exercise(*second, memory.bytes(page + 1));
    EXPECT_EQ(peers_mappings(target, name), fast_path_is_on() ? 1U : 0U);
    second.reset();
    let_peer_poll(target);
    EXPECT_EQ(peers_mappings(target, name), 0U);
  }
}

TEST(ASharedFile, OfHugePagesIsMappedByPeers) {
  constexpr std::size_t huge = 2 * MiB;
  const int file = ::memfd_create("huge", MFD_HUGETLB);
  const bool available = ::fallocate(file, 0, 0, huge) == 0;
  if (available) {
    in_child([&] {
      Target target;
      const Mapping memory(huge, MAP_SHARED, file);
      const auto region = target.expose(memory.bytes(page + 1));
      target.exercise(*region, memory.bytes(huge - size));
      EXPECT_EQ(peers_mappings(target, "memfd:huge"), fast_path_is_on() ? 1U : 0U);
    });
  }
  ::close(file);
  if (!available) GTEST_SKIP() << "the machine has no huge page to spare";
}

TEST_IN_CHILD(ASharedFile, ThatHasGrownOrHasNoNameOrDescriptorIsReached) {
  Target target;
  const int file = make_file("growing");
  const Mapping memory(2 * size, MAP_SHARED, file);
  const auto early = target.expose(memory.bytes(0, size));
  target.exercise(*early, memory.bytes(0, size));
  must(::ftruncate(file, 2 * size));
  target.exercise(memory.bytes());
  ::close(file);
  target.exercise(memory.bytes(size));
}

TEST_IN_CHILD(ASharedFile, KeepsItsOwnersLocksAndCanBeSealedAfterwards) {
  Target target;
  const int file = make_file("locked", MFD_ALLOW_SEALING);
  struct flock whole {
    .l_type = F_WRLCK
  };
  must(::fcntl(file, F_SETLK, &whole));
  target.exercise(Mapping(size, MAP_SHARED, file).bytes());
  in_child([&] {
    must(::fcntl(file, F_GETLK, &whole));
    EXPECT_EQ(whole.l_pid, ::getppid());
  });
  let_peer_poll(target);
  EXPECT_EQ(::fcntl(file, F_ADD_SEALS, F_SEAL_WRITE), 0);
}

TEST_IN_CHILD(ASharedFile, ThatIsReadOnlyAtFirstCanBeMadeWritable) {
  Target target;
  const Mapping memory(size, MAP_SHARED, make_file("reregistered"));
  fill(memory.bytes(), 1);
  const auto region = target.expose(memory.bytes(), IBV_ACCESS_REMOTE_READ);
  EXPECT_TRUE(target.peer_reads(remote_of(*region), size, 1));
  // Not every provider has the verb.
  if (ibv_rereg_mr(region.get(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, full_access) ==
      0) {
    target.exercise(*region, memory.bytes());
  }
}

TEST(ASharedFile, ThatIsTruncatedFailsTheRequestAndRaisesNoSignal) {
  enum class Habit { none, handles, blocks };
  for (const Habit habit : {Habit::none, Habit::handles, Habit::blocks}) {
    in_child([=] {
      start_transcript();
      Target target;
      const int file = make_file("truncated");
      const Mapping memory(size, MAP_SHARED, file);
      const auto region = target.expose(memory.bytes());
      target.exercise(*region, memory.bytes());
      target.peer.run([=](Side&) {
        sigset_t all;
        sigfillset(&all);
        if (habit == Habit::blocks) pthread_sigmask(SIG_SETMASK, &all, nullptr);
        if (habit == Habit::handles) {
          EXPECT_EQ(std::signal(SIGBUS, ::_exit), SIG_DFL);
        }
      });
      must(::ftruncate(file, page));
      EXPECT_EQ(target.peer_writes(remote_of(*region), size, 1), IBV_WC_REM_ACCESS_ERR);

      const Pair pair;
      must(::ftruncate(file, size));
      const auto own = pair.a.device.register_memory(memory.bytes());
      must(::ftruncate(file, page));
      EXPECT_EQ(pair.a.qp.execute(
                    {IBV_WR_RDMA_WRITE, {segment_of(*own, 0, size)}, pair.b.buffer.remote()}),
                IBV_WC_LOC_PROT_ERR);
    });
  }
}

TEST_IN_CHILD(ASharedFile, LeavesTheProgramItsOwnBusErrors) {
  static sigjmp_buf landing;
  std::signal(SIGBUS, [](int) { siglongjmp(landing, 1); });
  const Pair pair;
  const int file = make_file("touched");
  const Mapping memory(2 * size, MAP_SHARED, file);
  const auto region = pair.a.device.register_memory(memory.bytes(0, size));
  for (const bool raised : {false, true}) {
    ASSERT_EQ(pair.a.qp.execute(
                  {IBV_WR_RDMA_WRITE, {segment_of(*region, 0, size)}, pair.b.buffer.remote()}),
              IBV_WC_SUCCESS);
    if (sigsetjmp(landing, 1) != 0) continue;
    if (raised) {
      std::raise(SIGBUS);
    } else {
      std::atomic_ref(memory.word(size)).store(1);
    }
    ADD_FAILURE() << "the program's handler has not run";
  }
}

}  // namespace
}  // namespace programs::shared_files_test
