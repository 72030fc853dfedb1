// What rdma_cm leaves behind: for the peers of a killed process, and after many connections.
#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "programs/support/rdma_cm.hpp"

namespace cm::rdma_cm_lifetime_test {
namespace {

constexpr int no_listener = 8;
constexpr int consumer_reject = 28;

constexpr const char* role_variable = "RDMA_CM_TEST_PEER";

void play_server(std::uint16_t port) {
  const Channel channel;
  const Id listener = channel.listen(Address("0.0.0.0", port));
  raise(SIGSTOP);
  const Id passive = channel.take_request();
  raise(SIGSTOP);
  require(accept(passive) == 0, "rdma_accept");
  raise(SIGSTOP);
  channel.expect(RDMA_CM_EVENT_ESTABLISHED);
  raise(SIGSTOP);
}

void play_client(std::uint16_t port) {
  const Channel channel;
  const Id active = channel.dial(Address("127.0.0.1", port));
  raise(SIGSTOP);
  channel.expect(RDMA_CM_EVENT_ESTABLISHED);
  raise(SIGSTOP);
}

/// Turns a new process of this program into a peer, which runs no tests.
class PeerRole : public testing::Environment {
  void SetUp() override {
    const char* role = std::getenv(role_variable);
    if (role == nullptr) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    (role[0] == 's' ? play_server : play_client)(static_cast<std::uint16_t>(std::stoi(role + 1)));
    _exit(0);
  }
};
const testing::Environment* const peer_role = testing::AddGlobalTestEnvironment(new PeerRole);

/// Another process, which stops after each step of the handshake.
class Peer {
 public:
  Peer(char role, std::uint16_t port) {
    std::string setting = std::string(role_variable) + "=" + role + std::to_string(port);
    std::vector<char*> environment{setting.data()};
    for (char** entry = environ; *entry != nullptr; ++entry) environment.push_back(*entry);
    environment.push_back(nullptr);
    std::string program = std::filesystem::read_symlink("/proc/self/exe");
    std::string quiet = "--gtest_brief=1";
    const std::array<char*, 3> arguments{program.data(), quiet.data(), nullptr};
    errno =
        posix_spawn(&pid_, program.c_str(), nullptr, nullptr, arguments.data(), environment.data());
    require(errno == 0, "posix_spawn");
    await_stop();
  }
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer() { kill(); }

  void advance() {
    ::kill(pid_, SIGCONT);
    await_stop();
  }
  void kill() {
    if (pid_ == 0) return;
    ::kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

 private:
  void await_stop() {
    int status = 0;
    waitpid(pid_, &status, WUNTRACED);
    if (!WIFSTOPPED(status)) pid_ = 0;
    require(pid_ != 0, "the peer has ended");
  }

  pid_t pid_ = 0;
};

class KilledServer : public TwoChannels {
 protected:
  const std::uint16_t port = port_of(server.listen());
  Peer peer{'s', port};
  const Id active = client.dial(Address("127.0.0.1", port));
};

TEST_F(KilledServer, BeforeItReadsTheRequestRejectsItAndFreesItsPort) {
  peer.kill();
  client.expect(RDMA_CM_EVENT_REJECTED, consumer_reject);
  const Id later = client.dial(Address("127.0.0.1", port));
  client.expect(RDMA_CM_EVENT_REJECTED, no_listener);
  EXPECT_EQ(bind_to(server.create(), Address("0.0.0.0", port)), 0);
}

TEST_F(KilledServer, BeforeItAcceptsRejectsTheRequest) {
  peer.advance();
  peer.kill();
  client.expect(RDMA_CM_EVENT_REJECTED, consumer_reject);
}

TEST_F(KilledServer, BeforeItsReplyIsReadMakesAConnectError) {
  peer.advance();
  peer.advance();
  peer.kill();
  client.expect(RDMA_CM_EVENT_CONNECT_ERROR, -1);
}

TEST_F(KilledServer, OnceConnectedDisconnects) {
  peer.advance();
  peer.advance();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  peer.advance();
  peer.kill();
  client.expect(RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(KilledServer, WhileItOwesADisconnectReplySendsIt) {
  peer.advance();
  peer.advance();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  ASSERT_EQ(rdma_disconnect(active.get()), 0);
  EXPECT_FALSE(client.readable());
  peer.kill();
  client.expect(RDMA_CM_EVENT_DISCONNECTED);
}

class KilledClient : public TwoChannels {
 protected:
  const Id listener = server.listen();
  Peer peer{'c', port_of(listener)};
  const Id passive = server.take_request();
};

TEST_F(KilledClient, BeforeTheAcceptMakesItFail) {
  peer.kill();
  EXPECT_EQ(accept(passive), EINVAL);
  EXPECT_FALSE(server.readable());
}

TEST_F(KilledClient, BeforeItReadsTheReplyRejectsIt) {
  ASSERT_EQ(accept(passive), 0);
  peer.kill();
  server.expect(RDMA_CM_EVENT_REJECTED, consumer_reject);
}

TEST_F(KilledClient, OnceConnectedDisconnects) {
  ASSERT_EQ(accept(passive), 0);
  peer.advance();
  peer.kill();
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_DISCONNECTED);
}

pid_t daemon_pid() {
  const char* directory = std::getenv("SOFTHCA_FABRIC_DIR");
  require(directory != nullptr, "SOFTHCA_FABRIC_DIR");
  // By way of a descriptor, since the path may be too long for a socket address.
  const int folder = open(directory, O_PATH | O_CLOEXEC);
  sockaddr_un address{.sun_family = AF_UNIX};
  std::snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", folder);
  const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  ucred daemon{};
  socklen_t size = sizeof daemon;
  require(::connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 &&
              getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &daemon, &size) == 0,
          "the daemon's socket");
  close(fd);
  close(folder);
  return daemon.pid;
}

struct Usage {
  explicit Usage(pid_t pid) {
    const std::filesystem::path process = "/proc/" + std::to_string(pid);
    descriptors = std::distance(std::filesystem::directory_iterator(process / "fd"), {});
    long size = 0;
    std::ifstream(process / "statm") >> size >> resident_bytes;
    resident_bytes *= sysconf(_SC_PAGESIZE);
  }

  long descriptors = 0;
  long resident_bytes = 0;
};

using ManyConnections = TwoChannels;

TEST_F(ManyConnections, LeaveDescriptorsAndMemoryFlat) {
  const Id listener = server.listen();
  const auto connect_and_close = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      const Channel own;
      const Id active = own.dial(loopback(listener));
      const Id passive = server.take_request();
      require(accept(passive) == 0, "rdma_accept");
      own.expect(RDMA_CM_EVENT_ESTABLISHED);
      server.expect(RDMA_CM_EVENT_ESTABLISHED);
      require(rdma_disconnect(active.get()) == 0, "rdma_disconnect");
      server.expect(RDMA_CM_EVENT_DISCONNECTED);
    }
  };
  const std::array processes{getpid(), daemon_pid()};
  connect_and_close(100);
  const std::array before{Usage(processes[0]), Usage(processes[1])};
  connect_and_close(5000);
  for (std::size_t i = 0; i < processes.size(); ++i) {
    SCOPED_TRACE(i == 0 ? "the program" : "the daemon");
    const Usage after(processes[i]);
    EXPECT_LE(after.descriptors, before[i].descriptors);
#ifndef __SANITIZE_ADDRESS__  // It keeps freed memory in quarantine.
    EXPECT_LE(after.resident_bytes, before[i].resident_bytes + 256 * 1024L);
#endif
  }
}

}  // namespace
}  // namespace cm::rdma_cm_lifetime_test
