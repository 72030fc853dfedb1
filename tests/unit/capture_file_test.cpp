// A capture file is a chain of whole blocks, whatever happens to its writer.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "fabric/capture/block_file.hpp"

namespace softhca::fabric::capture_file_test {
namespace {

class CaptureFile : public testing::Test {
 protected:
  ~CaptureFile() override { ::unlink(path.c_str()); }

  /// Block n has n in each word, and sizes that meet every offset in a page.
  static void add_block(BlockFile& file, std::uint32_t n) {
    const std::vector<std::uint32_t> words(1 + n * 37 % 2400, n);
    file.add(6, std::as_bytes(std::span(words)), {});
  }

  [[noreturn]] void write_until_stopped() const {
    BlockFile file = BlockFile::create(path).value();
    for (std::uint32_t n = 0; n < 20'000; ++n) {
      add_block(file, n);
      if (n % 16 == 0 && !file.flush()) break;
    }
    // Waits to be killed.
    ::raise(SIGSTOP);
    ::_exit(0);
  }

  /// It is left to be reaped, so that its pid stays its own.
  static bool has_stopped(pid_t writer) {
    siginfo_t info{};
    ::waitid(P_PID, writer, &info, WEXITED | WSTOPPED | WNOHANG | WNOWAIT);
    return info.si_pid != 0;
  }

  static void end(pid_t writer) {
    ::kill(writer, SIGKILL);
    ::waitpid(writer, nullptr, 0);
  }

  [[nodiscard]] off_t size() const {
    struct stat status {};
    ::stat(path.c_str(), &status);
    return status.st_size;
  }

  /// The blocks that a reader does not skip.
  [[nodiscard]] std::uint32_t check_blocks() const {
    std::vector<std::uint32_t> words(size() / 4);
    std::ifstream(path).read(reinterpret_cast<char*>(words.data()), size());
    std::uint32_t n = 0;
    bool skipped = false;
    for (std::size_t at = 0, length = 0; at < words.size(); at += length) {
      length = words.at(at + 1) / 4;
      if (length < 3 || words.at(at + length - 1) != length * 4) throw std::runtime_error("torn");
      if (words[at] != 6) {
        skipped = true;
        continue;
      }
      const std::uint32_t own = words[at + 2];
      EXPECT_TRUE(skipped || own == n);
      EXPECT_EQ(std::count(&words[at + 2], &words[at + 3 + own * 37 % 2400], own),
                1 + own * 37 % 2400);
      ++n;
    }
    return n;
  }

  const std::string path = testing::TempDir() + "softhca-blocks-" + std::to_string(::getpid());
};

TEST_F(CaptureFile, HoldsEveryBlockThatWasFlushed) {
  BlockFile file = BlockFile::create(path).value();
  for (std::uint32_t n = 0; n <= 1400; ++n) {
    add_block(file, n);
    ASSERT_TRUE(n % 7 != 0 || file.flush());
  }
  EXPECT_EQ(check_blocks(), 1401);
}

TEST_F(CaptureFile, IsWholeWhereverItsWriterIsKilled) {
  for (off_t round = 1; round <= 20; ++round) {
    ::unlink(path.c_str());
    const pid_t writer = ::fork();
    ASSERT_GE(writer, 0);
    if (writer == 0) write_until_stopped();
    while (size() < round * 20'000 && !has_stopped(writer)) ::sched_yield();
    end(writer);
    EXPECT_NO_THROW(std::ignore = check_blocks());
  }
}

TEST_F(CaptureFile, IsWholeWhenTheDiskFillsUp) {
  const pid_t writer = ::fork();
  ASSERT_GE(writer, 0);
  if (writer == 0) {
    const rlimit limit{300'001, 300'001};
    ::setrlimit(RLIMIT_FSIZE, &limit);
    std::signal(SIGXFSZ, SIG_IGN);
    write_until_stopped();
  }
  while (!has_stopped(writer)) ::sched_yield();
  end(writer);
  EXPECT_LE(size(), 300'001);
  EXPECT_GT(check_blocks(), 40);
}

}  // namespace
}  // namespace softhca::fabric::capture_file_test
