// Wrong programs and their corrected twins, and what softhca writes to their standard error.
#pragma once

#include "programs/support/pair.hpp"

namespace programs {

/// Gives this process, and the children that it makes from now on, a new standard error.
void start_transcript();
/// What softhca has written to it. Some providers write there too.
std::string transcript();

/// Expects each of these texts to be there already.
void expect_told(const std::vector<std::string>& facts, Caller caller = Caller::current());
/// The same for a program that hangs, and is told in time.
void await_told(const std::vector<std::string>& facts, Caller caller = Caller::current());
/// How many messages there are.
std::size_t times_told();

std::string hex(std::uint64_t number);
/// As in "QP 0x4a".
std::string name_of(const QueuePair& qp);
/// As in "process 4121 (program_tests)".
std::string process_name(pid_t pid);

/// Runs `program` twice, each time in a process of its own with a transcript. It has to draw a
/// message when it is wrong, and none when it is not.
void run_twins(const std::function<void(bool wrong)>& program);

/// A test whose body is both twins, and has the parameter `wrong`. It needs `condition`.
#define MISTAKE_IF(condition, Suite, Name)                    \
  void Suite##Name(bool wrong);                               \
  TEST(Suite, Name) {                                         \
    if (!(condition)) GTEST_SKIP() << "it needs " #condition; \
    programs::run_twins(Suite##Name);                         \
  }                                                           \
  void Suite##Name(bool wrong)
#define MISTAKE(Suite, Name) MISTAKE_IF(true, Suite, Name)

}  // namespace programs
