#include "preload/descriptors.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <charconv>
#include <map>
#include <tuple>

#include "abi/control/device_nodes.hpp"
#include "base/placement.hpp"
#include "memory/space.hpp"
#include "preload/forks.hpp"

namespace softhca::preload::descriptors {

SOFTHCA_BULKY constinit std::array<std::atomic<Mark>, limit> marks{};
constinit std::atomic<unsigned> marks_end{0};

namespace {

/// Our own descriptors carry this as their SIGIO number, which nothing ever sends for them.
constexpr long internal_tag = 61;
constexpr Duration confirmation_lifetime = std::chrono::microseconds(500);

/// By descriptor. An entry holds while its mark says so, so the child of a fork finds none half
/// written.
constexpr int entries_per_chunk = 256;
using Chunk = std::array<OpenFile, entries_per_chunk>;
SOFTHCA_BULKY constinit std::array<Chunk*, limit / entries_per_chunk> chunks{};

OpenFile& entry_of(int fd) {
  Chunk*& chunk = chunks[fd / entries_per_chunk];
  if (chunk == nullptr) chunk = new Chunk;
  return (*chunk)[fd % entries_per_chunk];
}

template <class Visitor>
void for_each_file(int first, int last, Visitor visit) {
  for (int fd = first; fd <= last && fd < static_cast<int>(marks_end.load()); ++fd) {
    if (mark_of(fd) == Mark::file) visit(fd, entry_of(fd));
  }
}

/// What follows from the entries. The child of a fork makes it anew.
struct Openings {
  std::map<std::tuple<dev_t, ino_t, off_t>, unsigned> counts;
  std::vector<OpenFile> orphans;

  unsigned& count_of(const OpenFile& file) {
    return counts[{file.device, file.inode, file.position}];
  }
};

constinit ProcessMutex table_mutex;
/// Never destroyed: other threads may go on while the process exits.
constinit Openings* known_openings = nullptr;

Openings& openings() {
  if (known_openings == nullptr) known_openings = new Openings;
  return *known_openings;
}

void erase(int fd, const OpenFile& file) {
  marks[fd].store(Mark::none);
  if (--openings().count_of(file) != 0) return;
  openings().counts.erase({file.device, file.inode, file.position});
  openings().orphans.push_back(file);
}

void mark(int fd, Mark what) {
  marks[fd].store(what);
  const unsigned needed = fd + 1;
  unsigned end = marks_end.load();
  while (end < needed && !marks_end.compare_exchange_weak(end, needed)) {
  }
}

void guard(int fd) {
  forget(fd, fd);
  ::syscall(SYS_fcntl, fd, F_SETSIG, internal_tag);
  mark(fd, Mark::internal);
}

bool identify(int fd, OpenFile& file) {
  const int saved = errno;
  struct stat status {};
  const bool open = ::syscall(SYS_fstat, fd, &status) == 0;
  const bool reopened = static_cast<std::uint64_t>(status.st_size) == memory::shared_file_size;
  file.position = reopened ? ::syscall(SYS_lseek, fd, 0L, SEEK_CUR) : 0;
  errno = saved;
  file.device = status.st_dev;
  file.inode = status.st_ino;
  return open;
}

bool same_file(const OpenFile& a, const OpenFile& b) {
  return a.device == b.device && a.inode == b.inode && a.position == b.position;
}

/// Where our own descriptors start. Programs choose round numbers for `dup2`, and those that use
/// `select` need the ones below 1024. A still higher floor would only make the kernel's table
/// larger.
long floor_under(rlim_t allowed) {
  return static_cast<long>(std::min<rlim_t>(allowed, 2048) * 5 / 8 + 3);
}

}  // namespace

std::optional<OpenFile> find(int fd) {
  OpenFile actual;
  if (mark_of(fd) != Mark::file || !identify(fd, actual)) return std::nullopt;
  const std::lock_guard lock(table_mutex);
  if (mark_of(fd) != Mark::file) return std::nullopt;
  OpenFile& known = entry_of(fd);
  known.confirmed_at = monotonic_now();
  if (same_file(known, actual)) return known;
  erase(fd, known);
  return std::nullopt;
}

std::optional<OpenFile> find_recent(int fd) {
  const std::lock_guard lock(table_mutex);
  const bool recent = mark_of(fd) == Mark::file &&
                      monotonic_now() - entry_of(fd).confirmed_at < confirmation_lifetime;
  return recent ? std::optional(entry_of(fd)) : std::nullopt;
}

bool remember(int fd, OpenFile file) {
  if (fd >= limit || !identify(fd, file)) return false;
  const std::lock_guard lock(table_mutex);
  ++openings().count_of(file);
  for_each_file(fd, fd, erase);
  entry_of(fd) = file;
  mark(fd, Mark::file);
  return true;
}

void recognise(int fd) {
  if (find(fd)) return;
  constexpr std::string_view folder = "/proc/self/fd/", kind = "/memfd:";
  std::array<char, 64> path{}, target{};
  std::to_chars(std::ranges::copy(folder, path.data()).out, &path.back(), fd);
  const int saved = errno;
  ::syscall(SYS_readlinkat, AT_FDCWD, path.data(), target.data(), target.size() - 1);
  errno = saved;
  const std::string_view name(&target[kind.size()]);
  const auto adapter =
      control::index_in(name.substr(0, name.find(' ')), control::uverbs_file_prefix);
  OpenFile file{.kind = FileKind::uverbs, .inherited = true, .adapter = adapter.value_or(0)};
  if (!adapter || !identify(fd, file)) return;
  {
    // It may be one that this process has already.
    const std::lock_guard lock(table_mutex);
    for_each_file(0, limit, [&](int /*fd*/, const OpenFile& known) {
      if (same_file(known, file)) file = known;
    });
  }
  remember(fd, file);
}

bool is_open(control::FileId id) {
  const std::lock_guard lock(table_mutex);
  bool open = false;
  for_each_file(0, limit, [&](int /*fd*/, const OpenFile& file) { open = open || file.id == id; });
  return open;
}

std::vector<OpenFile> channels_of(control::FileId context) {
  const std::lock_guard lock(table_mutex);
  std::vector<OpenFile> channels;
  for_each_file(0, limit, [&](int /*fd*/, const OpenFile& file) {
    if (file.context == context && file.id != control::FileId::none) channels.push_back(file);
  });
  return channels;
}

void set_id(const OpenFile& file, control::FileId id) {
  const std::lock_guard lock(table_mutex);
  for_each_file(0, limit, [&](int /*fd*/, OpenFile& other) {
    if (same_file(file, other)) other.id = id;
  });
}

void forget(int first, int last) {
  const std::lock_guard lock(table_mutex);
  for_each_file(first, last, erase);
}

std::vector<OpenFile> take_orphans() {
  const std::lock_guard lock(table_mutex);
  return std::exchange(openings().orphans, {});
}

UniqueFd hide(UniqueFd fd) {
  if (!fd) return fd;
  rlimit allowed{};
  ::getrlimit(RLIMIT_NOFILE, &allowed);
  const long floor = floor_under(allowed.rlim_cur);
  if (UniqueFd moved(::syscall(SYS_fcntl, fd.get(), F_DUPFD_CLOEXEC, floor)); moved)
    fd = std::move(moved);
  if (fd.get() < limit) guard(fd.get());
  return fd;
}

bool restore(int number, const UniqueFd& fresh) {
  UniqueFd moved(::syscall(SYS_fcntl, fresh.get(), F_DUPFD_CLOEXEC, number));
  if (moved.get() != number) return false;
  guard(moved.release());
  return true;
}

bool is_internal(int fd) {
  if (mark_of(fd) != Mark::internal) return false;
  const int saved = errno;
  const bool tagged = ::syscall(SYS_fcntl, fd, F_GETSIG) == internal_tag;
  errno = saved;
  return tagged;
}

std::optional<int> next_internal(int first) {
  for (int fd = first; fd < static_cast<int>(marks_end.load()); ++fd) {
    if (is_internal(fd)) return fd;
  }
  return std::nullopt;
}

void after_fork_in_child() {
  for (auto fd = next_internal(0); fd; fd = next_internal(*fd + 1)) ::syscall(SYS_close, *fd);
  table_mutex.reset();
  known_openings = nullptr;
  for_each_file(0, limit, [](int /*fd*/, OpenFile& file) {
    file.id = control::FileId::none;
    file.inherited = true;
    ++openings().count_of(file);
  });
}

}  // namespace softhca::preload::descriptors
