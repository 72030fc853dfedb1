#include "memory/mappings/queue_pages.hpp"

#include <sys/mman.h>

#include "base/result.hpp"

namespace softhca::memory {
namespace {

constexpr int read_write = PROT_READ | PROT_WRITE;

bool is_zero(ByteView bytes) {
  return bytes[0] == std::byte{} && std::memcmp(&bytes[0], &bytes[0] + 1, bytes.size() - 1) == 0;
}

/// Most of a large ring is never used, and must not come to take memory.
void for_each_written(const Area& area, const std::function<void(AddressRange)>& visit) {
  const auto split = [&](AddressRange touched) {
    AddressRange run{touched.begin, touched.begin};
    for (; run.end < touched.end; run.end += page_size()) {
      if (!is_zero({pointer_to(run.end), page_size()})) continue;
      if (!run.empty()) visit(run);
      run.begin = run.end + page_size();
    }
    if (!run.empty()) visit(run);
  };
  return area.inode == 0 ? for_each_touched(area.range, split) : split(area.range);
}

void read_stored(int file, AddressRange range) {
  // Seeking the end of a run could walk far beyond a small range.
  constexpr std::uint64_t few_pages = 16;
  for (std::uint64_t at = range.begin; at < range.end;) {
    const long begin = ::syscall(SYS_lseek, file, at, SEEK_DATA);
    if (begin < 0 || static_cast<std::uint64_t>(begin) >= range.end) return;
    const bool short_rest = range.end - begin <= few_pages * page_size();
    const std::uint64_t end = short_rest ? range.end : ::syscall(SYS_lseek, file, begin, SEEK_HOLE);
    at = std::min(end, range.end);
    ::syscall(SYS_pread64, file, begin, at - begin, begin);
  }
}

/// A queue that was just being shared, or made private, may be there already.
void map_where_free(AddressRange range, int file, std::uint64_t offset) {
  const int flags =
      MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED_NOREPLACE | (file < 0 ? MAP_ANONYMOUS : 0);
  if (range.empty() ||
      ::syscall(SYS_mmap, range.begin, range.size(), read_write, flags, file, offset) != -1 ||
      errno != EEXIST || range.size() == page_size()) {
    return;
  }
  const std::uint64_t half = page_floor(range.size() / 2);
  map_where_free({range.begin, range.begin + half}, file, offset);
  map_where_free({range.begin + half, range.end}, file, offset + half);
}

}  // namespace

std::pair<const std::uint64_t, QueuePages::Run>* QueuePages::run_at(AddressRange pages) {
  const auto after = runs_.lower_bound(pages.end);
  const bool overlaps = after != runs_.begin() && std::prev(after)->second.end > pages.begin;
  return overlaps ? &*std::prev(after) : nullptr;
}

int QueuePages::mappings_for(AddressRange pages) {
  return 1 - (run_at({pages.begin - 1, pages.begin}) != nullptr ? 1 : 0) -
         (runs_.contains(pages.end) ? 1 : 0);
}

Result<QueuePages::Held> QueuePages::hold_entries(AddressRange bytes, bool fresh) {
  const AddressRange pages = pages_around(bytes);
  if (bytes.begin != pages.begin || (bytes.end != pages.end && foreign_records.load()) ||
      mappings_ + mappings_for(pages) > most_mappings) {
    return leave_unshared(bytes);
  }
  if (fresh && bytes.end != pages.end) {
    Bytes rest(pages.end - bytes.end);
    ::syscall(SYS_pread64, own_.memory_file.get(), rest.data(), rest.size(), bytes.end);
    if (!is_zero(rest)) return leave_unshared(bytes);
  }
  if (const Result<Held> held = hold(bytes)) return held;
  return leave_unshared(bytes);
}

/// A provider gives out the records of a new page of its own from the start. One that it got from
/// the program's allocator may begin anywhere, and reach into the next.
Result<QueuePages::Held> QueuePages::hold_record(AddressRange bytes) {
  constexpr std::uint64_t first_record = 8;
  const AddressRange pages = pages_around(bytes);
  if (run_at(pages) == nullptr) {
    const auto neighbour = unshared_.lower_bound(pages.begin - page_size());
    if (foreign_records.load() || bytes.end - pages.begin > first_record ||
        (neighbour != unshared_.end() && *neighbour < pages.end)) {
      return leave_unshared(bytes);
    }
  }
  if (const Result<Held> held = hold(bytes)) return held;
  return leave_unshared(bytes);
}

Result<QueuePages::Held> QueuePages::leave_unshared(AddressRange bytes) {
  if (bytes.empty() || bytes.end > shared_file_size) {
    return refuse(reasons::InvalidValue{Quantity::queue_address, bytes.begin});
  }
  SOFTHCA_TRY(map_.pinnable_areas(pages_around(bytes), true, own_.memory_file.get()));
  unshared_.insert(bytes.begin);
  return Held{bytes, false};
}

void QueuePages::hold_again(Held held) {
  if (held.shared) {
    ++runs_.at(held.pages.begin).holds;
  } else {
    unshared_.insert(held.pages.begin);
  }
}

Result<QueuePages::Held> QueuePages::hold(AddressRange bytes) {
  const AddressRange pages = pages_around(bytes);
  const auto invalid = refuse(reasons::InvalidValue{Quantity::queue_address, bytes.begin});
  if (pages.empty() || pages.end > shared_file_size) return invalid;
  if (auto* held = run_at(pages)) {
    auto& [begin, run] = *held;
    if (begin > pages.begin || run.end < pages.end) return invalid;
    ++run.holds;
    return Held{{begin, run.end}};
  }
  Gaps::Node* gap = gaps_.add({pages, pages.begin});
  if (const Result<> shared = share(pages); !shared) {
    gaps_.remove(gap);
    return refuse(shared.error());
  }
  mappings_ += mappings_for(pages);
  runs_[pages.begin] = {pages.end, 1, false, gap};
  return Held{pages};
}

Result<> QueuePages::share(AddressRange pages) {
  const int file = own_.shared_file.get();
  SOFTHCA_LET(areas, map_.pinnable_areas(pages, true, own_.memory_file.get()));
  if (std::ranges::any_of(areas, &Area::shared)) {
    return refuse(reasons::InvalidValue{Quantity::queue_address, pages.begin});
  }
  // Whatever was mapped here before may have left pages behind.
  punch_hole(file, pages.begin, pages.size());
  bool copied = true;
  for (const Area& area : areas) {
    for_each_written(area, [&](AddressRange run) {
      copied = copied && ::syscall(SYS_pwrite64, file, run.begin, run.size(), run.begin) ==
                             static_cast<long>(run.size());
    });
  }
  if (copied && map_shared(pages, pages.begin)) return {};
  punch_hole(file, pages.begin, pages.size());
  return refuse(reasons::SystemError{ENOMEM});
}

/// It is made elsewhere first, so that no fork finds it in place and still inheritable.
Result<> QueuePages::map_shared(AddressRange range, std::uint64_t offset) const {
  const long made =
      ::syscall(SYS_mmap, 0L, range.size(), read_write, MAP_SHARED, own_.shared_file.get(), offset);
  if (made == -1) return refuse_with_errno();
  ::syscall(SYS_madvise, made, range.size(), MADV_DONTFORK);
  if (::syscall(SYS_mremap, made, range.size(), range.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                range.begin) != -1) {
    return {};
  }
  ::syscall(SYS_munmap, made, range.size());
  return refuse(reasons::SystemError{ENOMEM});
}

Result<AddressRange> QueuePages::allocate(std::uint64_t size) {
  SOFTHCA_LET(mapping, Mapping::at_own_offset(own_.shared_file.get(), size));
  const AddressRange pages{address_of(mapping.data()), address_of(mapping.data()) + mapping.size()};
  ::syscall(SYS_madvise, mapping.release(), pages.size(), MADV_DONTFORK);
  runs_[pages.begin] = {pages.end, 1, true, nullptr};
  return pages;
}

Result<> QueuePages::map_view(AddressRange view, std::uint64_t offset) {
  note_view(view, offset);
  return map_shared(view, offset);
}

void QueuePages::note_view(AddressRange view, std::uint64_t offset) {
  views_.emplace(offset, gaps_.add({view, offset}));
  ::syscall(SYS_madvise, view.begin, view.size(), MADV_DONTFORK);
}

void QueuePages::release(Held held, bool keep_contents) {
  const AddressRange pages = held.pages;
  if (!held.shared) {
    unshared_.erase(unshared_.find(pages.begin));
    punch_hole(own_.shared_file.get(), place_of_copy(pages.begin), pages.size());
    return;
  }
  const auto run = runs_.find(pages.begin);
  if (--run->second.holds != 0) return;
  if (run->second.allocated) {
    ::syscall(SYS_munmap, pages.begin, pages.size());
    punch_hole(own_.shared_file.get(), pages.begin, pages.size());
  } else {
    make_private(pages, keep_contents);
    gaps_.remove(run->second.gap);
    mappings_ -= mappings_for(pages);
  }
  runs_.erase(run);
  for (auto view = views_.lower_bound(pages.begin); view != views_.end() && view->first < pages.end;
       view = views_.erase(view)) {
    gaps_.remove(view->second);
  }
}

/// A fresh mapping in place joins its neighbours again, which one that was moved there would not.
void QueuePages::make_private(AddressRange pages, bool keep_contents) const {
  const int file = own_.shared_file.get();
  for (const Area& area : map_.areas_in(pages)) {
    // The program may have unmapped a queue without destroying it.
    if (!area.shared || area.offset != area.range.begin) continue;
    // Pages that stay shared keep their contents.
    if (::syscall(SYS_mmap, area.range.begin, area.range.size(), read_write,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0L) == -1) {
      return;
    }
    if (keep_contents) read_stored(file, area.range);
  }
  punch_hole(file, pages.begin, pages.size());
}

/// It must not allocate, or the heap's new mapping could land in a gap.
void QueuePages::fill_gaps_in_child(int file) const {
  // Queues that were made one after the other are mostly neighbours, and take one call.
  Gap run{};
  gaps_.for_each([&](const Gap& gap) {
    const bool same_shift = gap.offset - gap.range.begin == run.offset - run.range.begin;
    if (same_shift && gap.range.begin == run.range.end) {
      run.range.end = gap.range.end;
    } else if (same_shift && gap.range.end == run.range.begin) {
      run = {{gap.range.begin, run.range.end}, gap.offset};
    } else {
      map_where_free(run.range, file, run.offset);
      run = gap;
    }
  });
  map_where_free(run.range, file, run.offset);
}

}  // namespace softhca::memory
