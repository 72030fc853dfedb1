#include "preload/devices/event_readers.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <string>

#include "base/placement.hpp"
#include "preload/descriptors.hpp"
#include "preload/session.hpp"

namespace softhca::preload {
namespace {

using namespace std::chrono_literals;

constexpr timespec nap{.tv_nsec = 50'000};
constexpr unsigned looks_that_prove_sleep = 3;
/// A reader that has computed for this long was not about to read.
constexpr Duration most_computing = 20ms;
constexpr Duration longest_wait = 2s;

struct Reader {
  std::atomic<control::FileId> channel;
  /// Its processor-time clock, which names the thread without a system call.
  std::atomic<clockid_t> clock;
  std::atomic<unsigned> reads;
};

/// Of two channels that share a place, the one that was read last has it.
Reader& reader_of(control::FileId channel) {
  SOFTHCA_BULKY static constinit std::array<Reader, 64> readers{};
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

/// Empty if the thread has ended.
std::optional<Duration> time_computed(clockid_t clock) {
  timespec used{};
  if (::clock_gettime(clock, &used) != 0) return std::nullopt;
  return std::chrono::seconds(used.tv_sec) + Duration(used.tv_nsec);
}

/// librdmacm follows an event up with commands on its id, and sleeps in them.
bool command_in_progress() { return !std::unique_lock(Session::mutex(), std::try_to_lock); }

bool falls_asleep(clockid_t clock, Duration computing) {
  const Instant give_up = monotonic_now() + longest_wait;
  const Duration most = time_computed(clock).value_or(Duration{}) + computing;
  for (unsigned looks = 0; looks < looks_that_prove_sleep;) {
    ::syscall(SYS_nanosleep, &nap, nullptr);
    if (time_computed(clock).value_or(most) >= most || monotonic_now() > give_up) return false;
    looks = is_asleep(clock) && !command_in_progress() ? looks + 1 : 0;
  }
  return true;
}

}  // namespace

void note_event_reader(control::FileId channel) {
  Reader& reader = reader_of(channel);
  reader.clock = own_clock();
  ++reader.reads;
  reader.channel = channel;
}

bool is_read_by_another_thread(control::FileId channel) {
  const Reader& reader = reader_of(channel);
  return reader.channel == channel && reader.clock != own_clock();
}

void wait_for_event_reader(control::FileId channel) {
  Reader& reader = reader_of(channel);
  const unsigned reads = reader.reads;
  if (!falls_asleep(reader.clock, most_computing) || reader.reads == reads)
    reader.channel = control::FileId::none;
}

void let_event_reader_return(int fd) {
  constexpr Duration way_back = 200us;
  const auto file = descriptors::find(fd);
  if (!file || file->kind != FileKind::rdma_cm || file->id == control::FileId::none ||
      !is_read_by_another_thread(file->id)) {
    return;
  }
  const int saved = errno;
  falls_asleep(reader_of(file->id).clock, way_back);
  errno = saved;
}

}  // namespace softhca::preload
