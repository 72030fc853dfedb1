#include "programs/support/transcript.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cinttypes>
#include <sstream>

namespace programs {
namespace {

std::string contents_of(int file) {
  struct stat about {};
  must(::fstat(file, &about));
  std::string text(about.st_size, '\0');
  if (::pread(file, text.data(), text.size(), 0) < 0) must(-1);
  return text;
}

bool has(const std::string& text, const std::string& fact) {
  return text.find(fact) != std::string::npos;
}

}  // namespace

void start_transcript() {
  const int file = ::memfd_create("transcript", MFD_CLOEXEC);
  must(::dup2(file, STDERR_FILENO) < 0 ? -1 : 0);
  ::close(file);
}

std::string transcript() {
  std::istringstream all(contents_of(STDERR_FILENO));
  std::string text;
  bool ours = false;
  for (std::string line; std::getline(all, line);) {
    ours = line.starts_with("softhca") || (ours && line.starts_with("  "));
    if (ours) text += line + "\n";
  }
  return text;
}

void expect_told(const std::vector<std::string>& facts, Caller caller) {
  const std::string text = transcript();
  for (const std::string& fact : facts) {
    if (has(text, fact)) continue;
    ADD_FAILURE_AT(caller.file_name(), static_cast<int>(caller.line()))
        << "'" << fact << "' is not in:\n"
        << text;
  }
}

void await_told(const std::vector<std::string>& facts, Caller caller) {
  eventually([&] { return has(transcript(), facts.front()); });
  expect_told(facts, caller);
}

std::size_t times_told() {
  const std::string text = "\n" + transcript();
  std::size_t count = 0;
  for (std::size_t at = 0; (at = text.find("\nsofthca: ", at)) != std::string::npos; ++at) ++count;
  return count;
}

std::string hex(std::uint64_t number) {
  std::array<char, 20> text{};
  std::snprintf(text.data(), text.size(), "0x%" PRIx64, number);
  return text.data();
}

std::string name_of(const QueuePair& qp) { return "QP " + hex(qp.number()); }

std::string process_name(pid_t pid) {
  return "process " + std::to_string(pid) + " (program_tests)";
}

void run_twins(const std::function<void(bool wrong)>& program) {
  for (const bool wrong : {true, false}) {
    SCOPED_TRACE(wrong ? "the wrong program" : "the corrected twin");
    in_child([&] {
      start_transcript();
      program(wrong);
      const std::string text = transcript();
      EXPECT_EQ(text.empty(), !wrong) << text;
      std::fputs(text.c_str(), stdout);
    });
  }
}

}  // namespace programs
