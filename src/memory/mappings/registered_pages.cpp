#include "memory/mappings/registered_pages.hpp"

#include <sys/mman.h>

#include "memory/transfer.hpp"

namespace softhca::memory {
namespace {

/// Where pages are set aside: far from all that the program has, so that they never come to lie
/// in a gap that it has made and counts on.
constexpr AddressRange aside_zone{0x5fULL << 40, 0x60ULL << 40};

[[gnu::tls_model("initial-exec")]] thread_local constinit volatile bool holds_lock = false;

bool is_locked(AddressRange pages) {
  return ::syscall(SYS_msync, pages.begin, pages.size(), MS_INVALIDATE) != 0 && errno == EBUSY;
}

/// Makes `address` the start of an extent, if one lies across it.
void split_at(std::vector<PageExtent>& extents, std::uint64_t address) {
  for (auto at = extents.begin(); at != extents.end(); ++at) {
    if (address <= at->present().begin || address >= at->present().end) continue;
    const std::uint64_t size = address - at->address;
    PageExtent rest = *at;
    rest.registered.begin = at->registered.end = at->registered.begin + size;
    rest.address += size;
    rest.offset += size;
    at = extents.insert(at + 1, rest);
  }
}

/// Joins what a change has split and left alike, so that lists do not grow for nothing.
void join_neighbours(std::vector<PageExtent>& extents) {
  const auto rest = [](const PageExtent& extent) {
    return std::tuple(extent.object, extent.file, extent.shared, extent.in_file, extent.set_aside,
                      extent.discarded_by);
  };
  auto last = extents.begin();
  for (auto next = last + 1; next != extents.end(); ++next) {
    if (rest(*last) == rest(*next) && !last->frozen && !next->frozen &&
        next->address == last->present().end &&
        next->offset == last->offset + last->registered.size()) {
      last->registered.end = next->registered.end;
    } else {
      *++last = *next;
    }
  }
  extents.erase(last + 1, extents.end());
}

}  // namespace

class RegisteredPages::Lock {
 public:
  explicit Lock(RegisteredPages& pages) : mutex_(pages.mutex_) {
    holds_lock = true;
    mutex_.lock();
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    mutex_.unlock();
    holds_lock = false;
    errno = saved_;
  }

 private:
  std::mutex& mutex_;
  int saved_ = errno;
};

/// Changes a region's extents, and brings the index and the executors' copy up to date.
template <class Change>
void RegisteredPages::edit(Region& region, Change change) {
  KeyEntry& key = region.key;
  std::vector<PageExtent>& extents = region.extents;
  // The daemon may have given the entry to somebody else, if the key is being deregistered.
  const bool ours = key.owner == spaces_.locker().self;
  if (ours) ++key.version;
  extents_aside_ -= std::ranges::count(extents, true, &PageExtent::set_aside);
  change(extents);
  join_neighbours(extents);
  extents_aside_ += std::ranges::count(extents, true, &PageExtent::set_aside);
  for (const auto place : region.places) index_.remove(place);
  region.places.clear();
  for (const PageExtent& extent : extents) {
    if (extent.address != 0) region.places.push_back(index_.add(extent.present(), region));
  }
  if (!ours) return;

  const PageExtent& first = extents.front();
  const bool plain = extents.size() == 1 && first.address == first.registered.begin &&
                     !first.in_file && !first.frozen;
  const std::size_t size = plain ? 0 : extents.size() * sizeof(PageExtent);
  const int file = spaces_.find(spaces_.locker().self)->handles().shared_file.get();
  if (size != 0 && ::syscall(SYS_pwrite64, file, extents.data(), size, extents.data()) !=
                       static_cast<long>(size)) {
    // Out of memory. A key that fails is better than one that reaches the wrong pages.
    key.key.store(0);
  }
  key.extents.store(address_of(extents.data()));
  key.extent_count.store(static_cast<std::uint32_t>(size / sizeof(PageExtent)));
  ++key.version;
}

void RegisteredPages::add(KeyEntry& key, std::span<const Area> areas, std::span<const FileId> files,
                          bool writable, bool by_pointer) {
  const Lock lock(*this);
  any_.store(true);
  edit(regions_.try_emplace(&key, Region{key, writable}).first->second, [&](auto& extents) {
    for (const Area& area : areas) {
      extents.push_back({.registered = area.range,
                         .address = area.range.begin,
                         .offset = area.shared ? area.offset : area.range.begin,
                         .object = area.shared ? shared_object(area.device, area.inode)
                                               : private_object(key.owner),
                         .file = files[extents.size()],
                         .shared = area.shared,
                         .in_file = area.shared || area.inode != 0});
    }
  });
  if (by_pointer) key.way.store(Way::own_pointer);
}

void RegisteredPages::remove(KeyEntry& key) {
  const Lock lock(*this);
  const auto entry = regions_.extract(&key);
  any_.store(!regions_.empty());
  for (const auto place : entry.mapped().places) index_.remove(place);
  for (const PageExtent& extent : entry.mapped().extents) {
    if (!extent.set_aside) continue;
    --extents_aside_;
    unmap_unused(extent.present());
  }
}

bool RegisteredPages::has_pages_in(AddressRange range) {
  if (!any_.load() || holds_lock || range.empty()) return false;
  const Lock lock(*this);
  return index_.find(range) != nullptr;
}

std::vector<RegisteredPages::Region*> RegisteredPages::regions_in(AddressRange range) {
  std::vector<Region*> regions;
  if (range.empty()) return regions;
  index_.find(range, [&](Region& region) {
    regions.push_back(&region);
    return false;
  });
  std::ranges::sort(regions);
  regions.erase(std::unique(regions.begin(), regions.end()), regions.end());
  return regions;
}

/// Returns the least range that has all the pages which it has frozen.
AddressRange RegisteredPages::freeze_locked(AddressRange range) {
  std::vector<PageExtent> frozen;
  for (Region* region : regions_in(range)) {
    edit(*region, [&](std::vector<PageExtent>& extents) {
      split_at(extents, range.begin);
      split_at(extents, range.end);
      for (PageExtent& extent : extents) {
        if (extent.present().overlaps(range) && !std::exchange(extent.frozen, true)) {
          frozen.push_back(extent);
        }
      }
    });
  }
  if (frozen.empty()) return {};
  spaces_.commons().leases[ProcessTable::slot_of(spaces_.locker().self)].await_other_threads();
  AddressRange all = frozen.front().present();
  for (const PageExtent& extent : frozen) {
    const std::uint64_t offset = extent.shared ? extent.offset : extent.address;
    Transfer::cut_off(spaces_, extent.object, {offset, offset + extent.registered.size()});
    all = {std::min(all.begin, extent.address), std::max(all.end, extent.present().end)};
  }
  return all;
}

void RegisteredPages::thaw_locked(AddressRange range, std::uint64_t address,
                                  std::optional<Cause> aside) {
  for (Region* region : regions_in(range)) {
    edit(*region, [&](std::vector<PageExtent>& extents) {
      split_at(extents, range.end);
      for (PageExtent& extent : extents) {
        if (!extent.present().overlaps(range) || !std::exchange(extent.frozen, false)) continue;
        extent.address = address == 0 ? 0 : address + (extent.address - range.begin);
        if (aside && !extent.set_aside) extent.discarded_by = *aside;
        extent.set_aside = address != 0 && (extent.set_aside || aside);
      }
    });
  }
}

void RegisteredPages::freeze(AddressRange range) {
  const Lock lock(*this);
  freeze_locked(range);
}

void RegisteredPages::thaw(AddressRange range, std::uint64_t address) {
  const Lock lock(*this);
  thaw_locked(range, address, std::nullopt);
}

/// Those that are frozen may only have moved, and their mover will say where to.
void RegisteredPages::lose(AddressRange range) {
  const Lock lock(*this);
  for (Region* region : regions_in(range)) {
    edit(*region, [&](std::vector<PageExtent>& extents) {
      split_at(extents, range.begin);
      split_at(extents, range.end);
      for (PageExtent& extent : extents) {
        if (extent.present().overlaps(range) && !extent.frozen) extent.address = 0;
      }
    });
  }
}

/// Moves page tables and no data. The old range stays mapped, so nobody else can be given it.
/// Returns 0 if the kernel cannot do it.
std::uint64_t RegisteredPages::move_aside(AddressRange pages, bool shared) {
  const std::uint64_t size = pages.size();
  const std::uint64_t hint = aside_zone.begin + bytes_moved_aside_ % aside_zone.size();
  bytes_moved_aside_ += size;
  const long to = ::syscall(SYS_mmap, hint, size, PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0L);
  if (to == -1) return 0;
  // The move would unlock all of the mapping that the pages lie in.
  const bool locked = !shared && is_locked(pages);
  if (locked) ::syscall(SYS_munlock, pages.begin, size);
  // An old size of 0 maps shared pages a second time.
  const long moved = ::syscall(SYS_mremap, pages.begin, shared ? 0 : size, size,
                               MREMAP_MAYMOVE | MREMAP_FIXED | (shared ? 0 : MREMAP_DONTUNMAP), to);
  if (moved == -1) ::syscall(SYS_munmap, to, size);
  if (locked) ::syscall(SYS_mlock2, pages.begin, size, MLOCK_ONFAULT);
  if (moved == -1) return 0;
  ::syscall(SYS_munlock, to, size);
  ::syscall(SYS_madvise, to, size, MADV_DONTFORK);
  ::syscall(SYS_mprotect, to, size, PROT_READ | PROT_WRITE);
  return to;
}

/// Sets the registered pages of one area aside, or else leaves them frozen. Returns their range.
AddressRange RegisteredPages::keep(const Area& area, Cause cause) {
  const AddressRange pages = freeze_locked(area.range);
  if (pages.empty() || extents_aside_ >= most_set_aside) return pages;
  if (const std::uint64_t aside = move_aside(pages, area.shared)) {
    thaw_locked(pages, aside, cause);
    unmap_unused({aside, aside + pages.size()});
  }
  return pages;
}

std::vector<AddressRange> RegisteredPages::set_aside(AddressRange range, Discard discard) {
  const Lock lock(*this);
  const bool advice = discard.cause == Cause::advised_away;
  std::vector<AddressRange> stale;
  for (const Area& area : map_.areas_in(range)) {
    if (advice && !discard.even_locked && is_locked(area.range)) break;
    if (advice && area.shared) continue;
    const bool same_again = area.shared && discard.maps_shared;
    const AddressRange pages = keep(area, same_again ? Cause::none : discard.cause);
    if (!pages.empty() && !same_again) stale.push_back(pages);
  }
  // Pages that libc has unmapped already.
  if (!advice) freeze_locked(range);
  return stale;
}

void RegisteredPages::unmap_unused(AddressRange aside) {
  std::vector<AddressRange> used{{aside.end, aside.end}};
  for (const Region* region : regions_in(aside)) {
    for (const PageExtent& extent : region->extents) {
      if (extent.present().overlaps(aside)) used.push_back(extent.present());
    }
  }
  std::ranges::sort(used, {}, &AddressRange::begin);
  for (const AddressRange next : used) {
    if (aside.begin < next.begin) ::syscall(SYS_munmap, aside.begin, next.begin - aside.begin);
    aside.begin = std::max(aside.begin, next.end);
  }
}

/// A system call passes over the protection of private pages. For shared ones it takes a second
/// mapping, which keeps the protection that they had.
void RegisteredPages::protect(AddressRange range, int protection) {
  const Lock lock(*this);
  bool had_pointer = false;
  for (Region* region : regions_in(range)) {
    const int needed = PROT_READ | (region->writable ? PROT_WRITE : 0);
    if ((protection & needed) == needed) continue;
    had_pointer |= region->key.way.exchange(Way::system_call) == Way::own_pointer;
    for (const PageExtent& extent : std::vector(region->extents)) {
      if (!extent.shared || extent.set_aside || !extent.present().overlaps(range)) continue;
      for (const Area& area : map_.areas_in(extent.present())) {
        if (!area.shared) continue;
        const AddressRange pages = keep(area, Cause::none);
        thaw_locked(pages, pages.begin, std::nullopt);
      }
    }
  }
  if (had_pointer) {
    spaces_.commons().leases[ProcessTable::slot_of(spaces_.locker().self)].await_other_threads();
  }
}

}  // namespace softhca::memory
