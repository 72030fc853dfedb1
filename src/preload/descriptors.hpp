// Which descriptors are the fabric's. A table says which ones may be, without a lock; since a
// number can be closed and reused unseen, the descriptor itself then has to confirm it.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "abi/control/protocol.hpp"

namespace softhca::preload {

enum class FileKind : std::uint8_t {
  uverbs,
  async_events,
  /// Those of a model's own methods.
  model_events,
  completion_channel,
  rdma_cm,
  umad,
  issm
};

/// Plain data, so that it may be held across a cancellation point.
struct OpenFile {
  FileKind kind{};
  /// None in the child of a fork, which has none of its parent's objects.
  control::FileId id{};
  /// It came from another process, and so may have objects that only the provider knows.
  bool inherited = false;
  /// The N of the device's name.
  std::uint32_t adapter = 0;
  /// Or the size of each of the `model_events`.
  std::uint32_t channel = 0;
  /// Of a completion channel: the uverbs file that made it.
  control::FileId context{};
  /// Of an rdma_cm channel: who opened it.
  uid_t user = 0;
  /// Filled in by `remember`.
  dev_t device = 0;
  ino_t inode = 0;
  /// Tells the openings of one regular file apart.
  off_t position = 0;
  Instant confirmed_at{};
};

namespace descriptors {

inline constexpr int limit = 1 << 20;
enum class Mark : std::uint8_t { none, file, internal };
extern std::array<std::atomic<Mark>, limit> marks;
/// No mark has ever lain at or above this, so most programs never touch the table.
extern std::atomic<unsigned> marks_end;

inline Mark mark_of(int fd) {
  return static_cast<unsigned>(fd) < marks_end.load(std::memory_order_relaxed)
             ? marks[fd].load(std::memory_order_relaxed)
             : Mark::none;
}

/// Keeps errno.
std::optional<OpenFile> find(int fd);
/// Without a system call, if `find` has found it within the last 500 µs.
std::optional<OpenFile> find_recent(int fd);
/// False if the number is too high.
bool remember(int fd, OpenFile file);
/// For a uverbs file that has come over a socket or across `exec`. Keeps errno.
void recognise(int fd);
bool is_open(control::FileId id);
/// The completion channels that a uverbs file has made.
std::vector<OpenFile> channels_of(control::FileId context);
/// For every descriptor of that file.
void set_id(const OpenFile& file, control::FileId id);

/// Those from `first` to `last` are closed or replaced.
void forget(int first, int last);
/// The files that have lost their last descriptor since the last call.
std::vector<OpenFile> take_orphans();

/// Moves one of the library's own descriptors out of the program's way, and guards it.
UniqueFd hide(UniqueFd fd);
bool is_internal(int fd);
/// The lowest guarded descriptor from `first` on.
std::optional<int> next_internal(int first);

/// Gives a guarded descriptor that the program has closed its number back. False if that is taken.
bool restore(int number, const UniqueFd& fresh);

void after_fork_in_child();

}  // namespace descriptors
}  // namespace softhca::preload
