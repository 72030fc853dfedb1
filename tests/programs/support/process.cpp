#include "programs/support/process.hpp"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>

namespace programs {
namespace {

/// A child may do a whole test, with several waits of its own.
constexpr auto child_patience = 6 * patience;

int failures_so_far() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

[[noreturn]] void live(const std::function<void(Pipe&)>& body, Pipe parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int inherited = failures_so_far();
  try {
    body(parent);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "in a child process: " << error.what();
  }
  std::fflush(nullptr);
  ::_exit(failures_so_far() == inherited ? 0 : 1);
}

}  // namespace

void Pipe::write(const void* data, std::size_t size) const {
  if (::send(descriptor, data, size, MSG_NOSIGNAL) != static_cast<ssize_t>(size)) must(-1);
}

void Pipe::read(void* data, std::size_t size, Caller caller) const {
  if (!readable(descriptor, child_patience)) give_up("the other process is silent", caller);
  if (::recv(descriptor, data, size, MSG_WAITALL) != static_cast<ssize_t>(size)) {
    give_up("the other process has hung up", caller);
  }
}

Child::Child(const std::function<void(Pipe& parent)>& body) {
  std::array<int, 2> ends{};
  must(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()));
  std::fflush(nullptr);
  pid_ = ::fork();
  if (pid_ < 0) must(-1);
  if (pid_ == 0) {
    ::close(ends[0]);
    live(body, Pipe{ends[1]});
  }
  ::close(ends[1]);
  descriptor = ends[0];
}

Child::~Child() {
  join();
  ::close(descriptor);
}

void Child::stop() const {
  if (pid_ == 0) give_up("the child has ended");
  must(::kill(pid_, SIGSTOP));
  siginfo_t change{};
  must(::waitid(P_PID, pid_, &change, WSTOPPED | WEXITED | WNOWAIT));
}

void Child::resume() const {
  if (pid_ != 0) ::kill(pid_, SIGCONT);
}

void Child::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
}

void Child::join() {
  if (pid_ == 0) return;
  resume();
  // Not close: children that were forked later hold this end too.
  ::shutdown(descriptor, SHUT_WR);
  int status = 0;
  if (!eventually([&] { return ::waitpid(pid_, &status, WNOHANG) != 0; }, child_patience)) {
    ADD_FAILURE() << "a child process hangs";
    return kill();
  }
  pid_ = 0;
  EXPECT_EQ(status, 0) << "is the wait status of a child process";
}

void in_child(const std::function<void()>& body) {
  Child([&](Pipe&) { body(); }).join();
}

std::string softhca(std::vector<std::string> arguments) {
  std::string command = std::filesystem::read_symlink("/proc/self/exe").replace_filename("softhca");
  Child child([&](Pipe& parent) {
    std::vector<char*> words{command.data()};
    for (std::string& argument : arguments) words.push_back(argument.data());
    words.push_back(nullptr);
    ::dup2(parent.descriptor, STDOUT_FILENO);
    must(::execv(words[0], words.data()));
  });
  std::string output;
  std::array<char, 4096> block{};
  while (readable(child.descriptor, child_patience)) {
    const ssize_t size = ::read(child.descriptor, block.data(), block.size());
    if (size <= 0) break;
    output.append(block.data(), size);
  }
  return output;
}

pid_t daemon_pid() {
  const std::string key = "\"daemon_pid\":";
  const std::string status = softhca({"status", "--json"});
  return std::stoi(status.substr(status.find(key) + key.size()));
}

bool in_own_fabric(std::vector<std::string> options) {
  const std::string marker = "PROGRAM_TESTS_OWN_FABRIC";
  if (std::getenv(marker.c_str()) != nullptr) return true;
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  options.insert(options.begin(),
                 {"run", "--private", "--memory", fast_path_is_on() ? "auto" : "copy"});
  options.insert(options.end(),
                 {"--", "env", marker + "=1", std::filesystem::read_symlink("/proc/self/exe"),
                  std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name()});
  const std::string output = softhca(options);
  EXPECT_NE(output.find("[  PASSED  ] 1 test."), std::string::npos) << output;
  return false;
}

bool fast_path_is_on() {
  const char* const mode = std::getenv("SOFTHCA_MEMORY");
  return mode == nullptr || std::string_view(mode) != "copy";
}

}  // namespace programs
