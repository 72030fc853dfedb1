#include "preload/remapper.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>

#include "base/result.hpp"
#include "memory/space.hpp"
#include "preload/write_barrier.hpp"

namespace softhca::preload {
namespace {

/// Bounds the memory that exists twice.
constexpr std::uint64_t step_size = 64ULL << 20;
constexpr int read_write = PROT_READ | PROT_WRITE;

/// A handler that wrote between the copy and the remap would lose its write.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

bool map_over(AddressRange range, int flags, int file) {
  return ::syscall(SYS_mmap, range.begin, range.size(), read_write, flags | MAP_FIXED, file,
                   file < 0 ? 0 : range.begin) != -1;
}

void protect(const Area& area, int protection) {
  if (area.protection != read_write)
    ::syscall(SYS_mprotect, area.range.begin, area.range.size(), protection);
}

bool is_zero(std::uint64_t page) {
  const std::byte* bytes = pointer_to(page);
  return bytes[0] == std::byte{} && std::memcmp(bytes, bytes + 1, page_size() - 1) == 0;
}

void for_each_written(AddressRange range, const std::function<void(AddressRange)>& visit) {
  for_each_touched(range, [&](AddressRange touched) {
    AddressRange run{touched.begin, touched.begin};
    for (; run.end < touched.end; run.end += page_size()) {
      if (!is_zero(run.end)) continue;
      if (!run.empty()) visit(run);
      run.begin = run.end + page_size();
    }
    if (!run.empty()) visit(run);
  });
}

}  // namespace

Remapper::Remapper(int shared_file, AddressMap& map) : file_(shared_file), map_(map) {
  struct stat status {};
  ::syscall(SYS_fstat, file_, &status);
  device_ = status.st_dev;
  inode_ = status.st_ino;
}

std::uint64_t Remapper::share(AddressRange range) {
  const SignalsBlocked blocked;
  for (std::uint64_t at = range.begin; at < range.end; at += step_size) {
    const AddressRange step{at, std::min(at + step_size, range.end)};
    // Whatever was mapped here before may have left pages behind.
    punch_hole(file_, step.begin, step.size());
    bool copied = true;
    for_each_written(step, [&](AddressRange run) {
      copied = copied && ::syscall(SYS_pwrite64, file_, run.begin, run.size(), run.begin) ==
                             static_cast<long>(run.size());
    });
    if (!copied || !map_over(step, MAP_SHARED, file_)) {
      punch_hole(file_, step.begin, step.size());
      return at;
    }
  }
  return range.end;
}

std::uint64_t Remapper::share_among_threads(AddressRange range) {
  if (map_.above_a_guard(range.begin)) return range.begin;
  const SignalsBlocked blocked;
  const auto barrier = WriteBarrier::raise(range);
  if (!barrier) return range.begin;
  if (!barrier->untouched()) return share(range);
  punch_hole(file_, range.begin, range.size());
  return map_over(range, MAP_SHARED, file_) ? range.end : range.begin;
}

Result<Mapping> Remapper::allocate(std::uint64_t size) const {
  SOFTHCA_LET(mapping, Mapping::anonymous(size));
  const AddressRange range{address_of(mapping.data()), address_of(mapping.data()) + size};
  punch_hole(file_, range.begin, size);
  if (!map_over(range, MAP_SHARED, file_)) return refuse_with_errno();
  return std::move(mapping);
}

void Remapper::discard(AddressRange range) const {
  punch_hole(file_, range.begin, range.size());
  ::syscall(SYS_munmap, range.begin, range.size());
}

/// Different advice makes two mappings of it, and `mremap` cannot resize across two.
void Remapper::pin_in_place(AddressRange range) {
  if (range.size() > page_size()) ::syscall(SYS_madvise, range.begin, page_size(), MADV_RANDOM);
}

void Remapper::for_each_stored(AddressRange range,
                               const std::function<void(AddressRange)>& visit) const {
  // Seeking the end of a run could walk far beyond a small range.
  constexpr std::uint64_t few_pages = 16;
  for (std::uint64_t at = range.begin; at < range.end;) {
    const long begin = ::syscall(SYS_lseek, file_, at, SEEK_DATA);
    if (begin < 0 || static_cast<std::uint64_t>(begin) >= range.end) return;
    const bool short_rest = range.end - begin <= few_pages * page_size();
    const std::uint64_t end =
        short_rest ? range.end : ::syscall(SYS_lseek, file_, begin, SEEK_HOLE);
    at = std::min(end, range.end);
    visit({static_cast<std::uint64_t>(begin), at});
  }
}

void Remapper::read_stored(AddressRange range, std::byte* to) const {
  for_each_stored(range, [&](AddressRange run) {
    for (std::uint64_t at = run.begin; at < run.end; at += step_size) {
      ::syscall(SYS_pread64, file_, to + (at - range.begin), std::min(step_size, run.end - at), at);
    }
  });
}

/// A fresh mapping in place joins its neighbours again, which one that was moved there would not.
void Remapper::restore(const Area& area) {
  const AddressRange range = area.range;
  const SignalsBlocked blocked;
  if (area.shared) {
    if (!map_over(range, MAP_PRIVATE | MAP_ANONYMOUS, -1)) return;
    read_stored(range, pointer_to(range.begin));
  } else {
    const auto kept = Mapping::anonymous(range.size());
    if (!kept) return;
    protect(area, read_write);
    std::vector<AddressRange> runs;
    const auto copy_of = [&](AddressRange run) { return kept->data() + (run.begin - range.begin); };
    for_each_written(range, [&](AddressRange run) {
      std::memcpy(copy_of(run), pointer_to(run.begin), run.size());
      runs.push_back(run);
    });
    if (map_over(range, MAP_PRIVATE | MAP_ANONYMOUS, -1)) {
      for (const AddressRange run : runs)
        std::memcpy(pointer_to(run.begin), copy_of(run), run.size());
    }
  }
  protect(area, area.protection);
}

void Remapper::restore(AddressRange range) {
  for (const Area& area : map_.areas_in(range)) {
    if (is_ours(area)) restore(area);
  }
  // Pages that could not be restored keep their contents.
  if (std::ranges::none_of(map_.areas_in(range),
                           [&](const Area& area) { return is_shared(area); })) {
    punch_hole(file_, range.begin, range.size());
  }
}

void Remapper::detach(AddressRange range) {
  for (const Area& area : map_.areas_in(range)) {
    if (!is_shared(area)) continue;
    if (!map_over(area.range, MAP_PRIVATE | MAP_NORESERVE, file_)) return;
    for_each_stored(area.range, [](AddressRange run) {
      for (std::uint64_t page = run.begin; page < run.end; page += page_size()) {
        // A write that changes nothing, so that the page is copied.
        __atomic_fetch_or(reinterpret_cast<volatile unsigned char*>(pointer_to(page)), 0,
                          __ATOMIC_RELAXED);
      }
    });
    protect(area, area.protection);
  }
  pin_in_place(range);
  punch_hole(file_, range.begin, range.size());
}

/// The child's copies are made now, since the parent goes on writing as soon as it has forked.
void Remapper::prepare_fork() {
  for (const Area& area : map_.areas_in({0, memory::shared_file_size})) {
    // A provider's view of queues that its device allocated. The engine's own windows are larger.
    const bool view = area.inode == inode_ && area.device == device_ && area.shared &&
                      area.range.size() < 2 * memory::Space::contiguous_bytes;
    if (!is_ours(area) && !view) continue;
    Area* last = copies_.empty() ? nullptr : &copies_.back().area;
    if (last != nullptr && last->range.end == area.range.begin && last->shared == area.shared &&
        last->protection == area.protection && last->offset + last->range.size() == area.offset) {
      last->range.end = area.range.end;
    } else {
      copies_.push_back({area});
    }
  }
  for (auto& [area, pages] : copies_) {
    if (!area.shared) continue;
    if (auto mapping = Mapping::anonymous(area.range.size())) {
      pages = std::move(*mapping);
      read_stored({area.offset, area.offset + area.range.size()}, pages.data());
    }
  }
}

void Remapper::after_fork_in_child() {
  for (auto& [area, pages] : copies_) {
    const std::uint64_t size = area.range.size();
    if (pages.data() != nullptr &&
        ::syscall(SYS_mremap, pages.data(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                  area.range.begin) != -1) {
      pages.release();
      protect(area, area.protection);
    } else {
      restore(area);
    }
  }
  copies_.clear();
}

}  // namespace softhca::preload
