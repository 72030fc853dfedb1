#include "diagnose/journal.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/complaint.hpp"

namespace softhca::daemon {
namespace {

constexpr std::size_t max_shapes = 1024;
/// Text that waits for a full pipe or a stopped terminal. It has to fit into one reply.
constexpr std::size_t max_unwritten_bytes = 16 * std::size_t{1024};

bool is_digit(char character) { return character >= '0' && character <= '9'; }

/// What repeats have in common: the words, less numbers and the unit or noun after each.
void add_shape(std::string& shape, std::string_view text) {
  bool after_number = false;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    const bool number = std::ranges::any_of(word, is_digit) && !word.starts_with("ibv_");
    const bool constant = !word.empty() && word.front() >= 'A' && word.front() <= 'Z';
    if (!number && (!after_number || constant)) shape += word;
    after_number = number;
    text.remove_prefix(std::min(word.size() + 1, text.size()));
  }
}

void make_printable(std::string& line) {
  line = printable(std::string_view(line).substr(0, Journal::max_line_bytes));
}

/// The daemon never waits for a program, and must not change the flags of its descriptor.
ssize_t write_without_waiting(int fd, std::string_view text) {
  struct stat about {};
  if (::fstat(fd, &about) != 0) return -1;
  if (S_ISREG(about.st_mode)) return ::write(fd, text.data(), text.size());
  if (S_ISSOCK(about.st_mode)) return ::send(fd, text.data(), text.size(), MSG_DONTWAIT);
  const std::string path = say("/proc/self/fd/{}", {fd});
  if (const UniqueFd own = open_file(path.c_str(), O_WRONLY | O_NONBLOCK | O_NOCTTY)) {
    return ::write(own.get(), text.data(), text.size());
  }
  // Another user made it. A pipe that is ready has room for this much.
  pollfd ready{.fd = fd, .events = POLLOUT};
  if (::poll(&ready, 1, 0) != 1) return -1;
  return ::write(fd, text.data(), std::min<std::size_t>(text.size(), PIPE_BUF));
}

/// Whether the program has put something else in the place of the descriptor that it handed over.
bool was_redirected(int fd, const std::string& path) {
  struct stat held {};
  struct stat present {};
  return ::fstat(fd, &held) == 0 && ::stat(path.c_str(), &present) == 0 &&
         (held.st_dev != present.st_dev || held.st_ino != present.st_ino);
}

}  // namespace

void Journal::add_reader(ProcessId reader, int pid, std::string name, std::string host) {
  readers_[reader] = {.pid = pid, .name = std::move(name), .host = std::move(host)};
}

void Journal::set_output(ProcessId reader, UniqueFd standard_error, bool quiet) {
  const auto found = readers_.find(reader);
  if (found == readers_.end()) return;
  found->second.standard_error = std::move(standard_error);
  found->second.quiet = quiet;
}

void Journal::remove_reader(ProcessId reader) {
  if (auto removed = readers_.extract(reader)) write_out(removed.mapped());
}

Journal::Entry* Journal::find(std::uint64_t sequence) {
  if (entries_.empty() || sequence < entries_.front().sequence) return nullptr;
  return &entries_[sequence - entries_.front().sequence];
}

void Journal::tell(ProcessId reader, Tone tone, Explanation explanation, std::uint64_t count,
                   std::optional<Finding> finding) {
  const auto found = readers_.find(reader);
  Reader& to = found != readers_.end() ? found->second : nobody_;
  Lines& details = explanation.details;
  details.resize(std::min(details.size(), max_lines - 1));
  make_printable(explanation.headline);
  std::ranges::for_each(details, make_printable);

  std::string shape = std::to_string(raw(tone));
  add_shape(shape, explanation.headline);
  if (!details.empty()) add_shape(shape, details.front());
  const Instant now = monotonic_now();
  // Strict mode has already told its repeats apart, by their backtraces.
  if (const auto told = to.told.find(shape);
      !finding && told != to.told.end() && now < told->second.when + repeat_period) {
    if (Entry* first = find(told->second.sequence)) first->count += count;
    return;
  }
  if (to.told.size() == max_shapes) to.told.clear();
  to.told[shape] = {++last_sequence_, now};

  const bool shown = tone == Tone::finding || (tone == Tone::explanation && !to.quiet);
  if (shown && &to != &nobody_ && to.unwritten.size() < max_unwritten_bytes) {
    to.unwritten += "softhca: " + explanation.headline + "\n";
    for (const std::string& line : details) to.unwritten += "  " + line + "\n";
    if (reader != caller_) write_out(to);
  }
  if (entries_.size() == max_entries) entries_.pop_front();
  entries_.push_back({last_sequence_, std::chrono::system_clock::now(), to.pid, to.name, to.host,
                      tone, std::move(explanation), count, std::move(finding)});
  if (on_entry) on_entry(reader, entries_.back());
}

void Journal::tell(ProcessId reader, Tone tone, std::string_view text) {
  Lines lines;
  while (!text.empty() && lines.size() < max_lines) {
    text.remove_prefix(lines.emplace_back(text.substr(0, text.find('\n'))).size());
    text.remove_prefix(text.empty() ? 0 : 1);
  }
  if (!lines.empty()) tell(reader, tone, Explanation{lines[0], {lines.begin() + 1, lines.end()}});
}

std::string Journal::end_call() {
  const auto found = readers_.find(std::exchange(caller_, ProcessId::none));
  if (found == readers_.end()) return {};
  std::string& unwritten = found->second.unwritten;
  std::string text = unwritten.substr(0, 2 * max_unwritten_bytes);
  unwritten.erase(0, text.size());
  return text;
}

void Journal::write_out(Reader& reader) {
  if (reader.unwritten.empty() || !reader.standard_error) return;
  const std::string path = say("/proc/{}/fd/2", {reader.pid});
  if (was_redirected(reader.standard_error.get(), path)) {
    reader.standard_error = open_file(path.c_str(), O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY);
  }
  const ssize_t written = write_without_waiting(reader.standard_error.get(), reader.unwritten);
  if (written > 0) reader.unwritten.erase(0, written);
}

}  // namespace softhca::daemon
