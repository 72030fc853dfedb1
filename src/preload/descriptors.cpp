#include "preload/descriptors.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <map>
#include <tuple>

#include "base/placement.hpp"
#include "memory/space.hpp"

namespace softhca::preload::descriptors {

SOFTHCA_BULKY constinit std::array<std::atomic<Mark>, limit> marks{};
constinit std::atomic<unsigned> marks_end{0};

namespace {

/// Our own descriptors carry this as their SIGIO number, which nothing ever sends for them.
constexpr long internal_tag = 61;
constexpr Duration confirmation_lifetime = std::chrono::microseconds(500);

struct Table {
  std::map<int, OpenFile> files;
  std::map<std::tuple<dev_t, ino_t, off_t>, unsigned> counts;
  std::vector<OpenFile> orphans;

  void erase(std::map<int, OpenFile>::iterator entry) {
    const auto count =
        counts.find({entry->second.device, entry->second.inode, entry->second.position});
    if (--count->second == 0) {
      counts.erase(count);
      orphans.push_back(entry->second);
    }
    Mark file = Mark::file;
    marks[entry->first].compare_exchange_strong(file, Mark::none);
    files.erase(entry);
  }
};

constinit std::mutex table_mutex;

void mark(int fd, Mark what) {
  marks[fd].store(what);
  const unsigned needed = fd + 1;
  unsigned end = marks_end.load();
  while (end < needed && !marks_end.compare_exchange_weak(end, needed)) {
  }
}

/// Never destroyed: other threads may go on while the process exits.
Table& table() {
  static auto* const instance = new Table;
  return *instance;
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

}  // namespace

std::mutex& mutex() { return table_mutex; }

std::optional<OpenFile> find(int fd) {
  OpenFile actual;
  if (mark_of(fd) != Mark::file || !identify(fd, actual)) return std::nullopt;
  const std::lock_guard lock(table_mutex);
  const auto entry = table().files.find(fd);
  if (entry == table().files.end()) return std::nullopt;
  entry->second.confirmed_at = monotonic_now();
  if (same_file(entry->second, actual)) return entry->second;
  table().erase(entry);
  return std::nullopt;
}

std::optional<OpenFile> find_recent(int fd) {
  const std::lock_guard lock(table_mutex);
  const auto entry = table().files.find(fd);
  const bool recent = entry != table().files.end() &&
                      monotonic_now() - entry->second.confirmed_at < confirmation_lifetime;
  return recent ? std::optional(entry->second) : std::nullopt;
}

bool remember(int fd, OpenFile file) {
  if (fd >= limit || !identify(fd, file)) return false;
  const std::lock_guard lock(table_mutex);
  ++table().counts[{file.device, file.inode, file.position}];
  if (const auto stale = table().files.find(fd); stale != table().files.end()) table().erase(stale);
  table().files.emplace(fd, file);
  mark(fd, Mark::file);
  return true;
}

void set_id(const OpenFile& file, control::FileId id) {
  const std::lock_guard lock(table_mutex);
  for (auto& [fd, other] : table().files) {
    if (same_file(file, other)) other.id = id;
  }
}

void forget(int first, int last) {
  const std::lock_guard lock(table_mutex);
  auto& files = table().files;
  for (auto at = files.lower_bound(first); at != files.end() && at->first <= last;)
    table().erase(at++);
}

std::vector<OpenFile> take_orphans() {
  const std::lock_guard lock(table_mutex);
  return std::exchange(table().orphans, {});
}

UniqueFd hide(UniqueFd fd) {
  if (!fd) return fd;
  rlimit allowed{};
  ::getrlimit(RLIMIT_NOFILE, &allowed);
  const long floor = static_cast<long>(std::min<rlim_t>(allowed.rlim_cur, 1024) / 2);
  if (UniqueFd moved(::syscall(SYS_fcntl, fd.get(), F_DUPFD_CLOEXEC, floor)); moved)
    fd = std::move(moved);
  if (fd.get() >= limit) return fd;
  ::syscall(SYS_fcntl, fd.get(), F_SETSIG, internal_tag);
  mark(fd.get(), Mark::internal);
  return fd;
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
  for (auto& [fd, file] : table().files) file.id = control::FileId::none;
  table().orphans.clear();
}

}  // namespace softhca::preload::descriptors
