#include "preload/event_readers.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <string>

namespace softhca::preload {
namespace {

using namespace std::chrono_literals;

constexpr timespec nap{.tv_nsec = 50'000};
constexpr unsigned looks_that_prove_sleep = 4;
/// A reader that has computed for this long was not about to read.
constexpr Duration most_computing = 20ms;
constexpr Duration longest_wait = 2s;

struct Reader {
  std::atomic<control::FileId> channel;
  /// Its processor-time clock, which names the thread without a system call.
  std::atomic<clockid_t> clock;
  std::atomic<bool> reading;
};

/// Of two channels that share a place, the one that was read last has it.
Reader& reader_of(control::FileId channel) {
  static constinit std::array<Reader, 64> readers{};
  return readers[raw(channel) % readers.size()];
}

clockid_t own_clock() {
  clockid_t clock{};
  ::pthread_getcpuclockid(::pthread_self(), &clock);
  return clock;
}

bool is_asleep(clockid_t clock) {
  const int thread = ~(clock >> 3);
  const std::string path = "/proc/self/task/" + std::to_string(thread) + "/stat";
  std::array<char, 64> line{};
  ::syscall(SYS_read, open_file(path.c_str(), O_RDONLY).get(), line.data(), line.size() - 1);
  const std::string_view text = line.data();
  const std::string_view state = text.substr(std::min(text.rfind(')'), text.size()));
  return !state.starts_with(") R") && !state.starts_with(") D");
}

}  // namespace

void note_event_reader(control::FileId channel, bool reading) {
  Reader& reader = reader_of(channel);
  reader.clock = own_clock();
  reader.reading = reading;
  reader.channel = channel;
}

bool ReaderCourtesy::owed() const {
  const Reader& reader = reader_of(channel_);
  return reader.channel == channel_ && reader.clock != own_clock();
}

void ReaderCourtesy::wait() {
  const int saved = errno;
  Reader& reader = reader_of(channel_);
  ::syscall(SYS_nanosleep, &nap, nullptr);
  timespec used{};
  const bool ended = ::clock_gettime(reader.clock, &used) != 0;
  const Duration readers_time = std::chrono::seconds(used.tv_sec) + Duration(used.tv_nsec);
  if (!began_) {
    began_ = monotonic_now();
    readers_time_at_first_ = readers_time;
  }
  looks_asleep_ = !reader.reading && is_asleep(reader.clock) ? looks_asleep_ + 1 : 0;
  if (ended || looks_asleep_ == looks_that_prove_sleep ||
      readers_time - readers_time_at_first_ > most_computing ||
      monotonic_now() - *began_ > longest_wait) {
    // Until it reads again, so that it holds up one command and not each.
    reader.channel = control::FileId::none;
  }
  errno = saved;
}

}  // namespace softhca::preload
