#include "preload/mapping_changes.hpp"

#include <sys/mman.h>

#include "preload/session.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload::mapping_changes {
namespace {

using memory::AddressRange;
using memory::RegisteredPages;
using Cause = RegisteredPages::Cause;

/// MADV_DONTNEED_LOCKED, of Linux 5.18, and MADV_GUARD_INSTALL, of 6.13.
constexpr int dont_need_even_locked = 24;
constexpr int install_guard = 102;

constinit std::atomic<bool> has_protection_keys{false};

/// Empty if the kernel will refuse them.
AddressRange pages_at(std::uint64_t address, std::uint64_t size) {
  const std::uint64_t end = page_ceil(address + size);
  if (address % page_size() != 0 || end <= address || end > memory::all_addresses.end) return {};
  return {address, end};
}

/// Null unless a key has pages in the range.
RegisteredPages* registered_in(AddressRange range) {
  Session* session = Session::current();
  if (session == nullptr || !session->registered_pages().has_pages_in(range)) return nullptr;
  const int saved = errno;
  if (!descriptors::is_internal(session->own().shared_file.get())) session->restore_descriptors();
  errno = saved;
  return &session->registered_pages();
}

/// Makes a call that discards the pages of `range` if it succeeds. Pages are set aside only if it
/// `will_succeed`; otherwise their keys lose them.
template <class WillSucceed>
long discarding(AddressRange range, RegisteredPages::Discard discard, WillSucceed will_succeed,
                const Call& call) {
  RegisteredPages* pages = registered_in(range);
  if (pages == nullptr) return call();
  const int saved = errno;
  if (will_succeed()) {
    for (const AddressRange stale : pages->set_aside(range, discard)) {
      if (strict::is_on) strict::discarded(stale);
    }
  } else {
    pages->freeze(range);
  }
  errno = saved;
  const long result = call();
  pages->thaw(range, result == -1 ? range.begin : 0);
  return result;
}

bool always() { return true; }

/// A provider maps its doorbells, or the queues that its device has allocated in the shared file.
void note_device_pages(AddressRange range, int fd, std::uint64_t offset) {
  const auto file = descriptors::find(fd);
  if (!file || file->kind != FileKind::uverbs || (file->position == 0 && offset != 0)) return;
  const std::lock_guard lock(Session::mutex());
  Session* session = Session::current();
  if (session == nullptr) return;
  if (file->position == 0) return add_doorbell_alarm(*session, *file, range.begin);
  session->queue_pages().note_view(range, offset);
}

}  // namespace

long map(std::uint64_t address, std::uint64_t size, int protection, int flags, int fd,
         std::uint64_t offset, const Call& call) {
  if ((flags & MAP_FIXED) != 0 && (flags & MAP_FIXED_NOREPLACE) == 0) {
    const auto works_elsewhere = [&] {
      const int plain = flags & ~(MAP_FIXED | MAP_POPULATE);
      const long trial = ::syscall(SYS_mmap, 0L, size, protection, plain, fd, offset);
      return trial != -1 && ::syscall(SYS_munmap, trial, size) == 0;
    };
    return discarding(pages_at(address, size),
                      {.cause = Cause::mapped_over, .maps_shared = (flags & MAP_SHARED) != 0},
                      works_elsewhere, call);
  }
  const long mapped = call();
  if (mapped == -1) return mapped;
  const AddressRange range = pages_at(mapped, size);
  if (descriptors::mark_of(fd) == descriptors::Mark::file) note_device_pages(range, fd, offset);
  // The range was free, so a key that has pages there has lost them to a call that no hook saw.
  if (RegisteredPages* pages = registered_in(range)) pages->lose(range);
  return mapped;
}

long unmap(std::uint64_t address, std::uint64_t size, const Call& call) {
  return discarding(pages_at(address, size), {Cause::unmapped}, always, call);
}

long remap(std::uint64_t address, std::uint64_t old_size, std::uint64_t new_size, int flags,
           std::uint64_t target, const Call& call) {
  const AddressRange old = pages_at(address, old_size);
  const AddressRange kept = pages_at(address, std::min(old_size, new_size));
  const AddressRange replaced =
      (flags & MREMAP_FIXED) != 0 ? pages_at(target, new_size) : AddressRange{};
  const auto will_succeed = [&] {
    const bool may_move = (flags & MREMAP_MAYMOVE) != 0;
    const auto areas = Session::current()->map().areas_in(kept);
    return areas.size() == 1 && areas[0].range == kept &&
           (flags & ~(MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP)) == 0 &&
           ((flags & MREMAP_FIXED) == 0 ||
            (may_move && !replaced.empty() && !replaced.overlaps(old))) &&
           ((flags & MREMAP_DONTUNMAP) == 0 || (may_move && old == kept && old_size == new_size));
  };
  const auto move = [&] {
    RegisteredPages* pages = (flags & MREMAP_MAYMOVE) != 0 ? registered_in(kept) : nullptr;
    if (pages == nullptr) return call();
    pages->freeze(kept);
    const long moved = call();
    const std::uint64_t now_at = moved == -1 ? kept.begin : moved;
    pages->thaw(kept, now_at);
    if (strict::is_on && now_at != kept.begin) strict::discarded(kept);
    return moved;
  };
  const auto shrink_and_move = [&] {
    if (kept.empty()) return call();
    return discarding({kept.end, old.end}, {Cause::unmapped}, will_succeed, move);
  };
  if (replaced.overlaps(old)) return call();
  return discarding(replaced, {Cause::mapped_over}, will_succeed, shrink_and_move);
}

long advise(std::uint64_t address, std::uint64_t size, int advice, const Call& call) {
  if (advice != MADV_DONTNEED && advice != dont_need_even_locked && advice != install_guard) {
    return call();
  }
  const AddressRange range = pages_at(address, size);
  // Shared pages survive it, but touching them raises SIGSEGV.
  if (RegisteredPages* pages = advice == install_guard ? registered_in(range) : nullptr) {
    pages->protect(range, PROT_NONE);
  }
  // With no pages it only tells whether the kernel knows the advice.
  const auto is_known = [&] { return ::syscall(SYS_madvise, address, 0L, advice) == 0; };
  return discarding(range,
                    {.cause = Cause::advised_away, .even_locked = advice == dont_need_even_locked},
                    is_known, call);
}

long protect(std::uint64_t address, std::uint64_t size, int protection, int key, const Call& call) {
  // Each thread has rights of its own for a key.
  if (key > 0) has_protection_keys.store(true);
  const AddressRange range = pages_at(address, size);
  if (RegisteredPages* pages = registered_in(range)) {
    pages->protect(range, key > 0 ? PROT_NONE : protection);
  }
  return call();
}

long detach(std::uint64_t address, const Call& call) {
  Session* session = Session::current();
  if (session == nullptr) return call();
  const int saved = errno;
  AddressRange segment{address, address};
  const auto areas = session->map().areas_in({address, memory::all_addresses.end});
  for (const memory::Area& area : areas) {
    if (!area.name.starts_with("/SYSV") || area.inode != areas[0].inode ||
        area.range.begin != segment.end || area.offset != segment.size()) {
      break;
    }
    segment.end = area.range.end;
  }
  errno = saved;
  return discarding(segment, {Cause::unmapped}, always, call);
}

void relocate(AddressRange range, const std::function<AddressRange()>& call) {
  RegisteredPages* pages = registered_in(range);
  if (pages != nullptr) pages->freeze(range);
  const AddressRange now = call();
  if (pages == nullptr) return;
  const AddressRange kept{range.begin, range.begin + std::min(range.size(), now.size())};
  pages->thaw(kept, now.begin);
  pages->thaw({kept.end, range.end}, 0);
}

void trimmed(AddressRange range) {
  if (RegisteredPages* pages = registered_in(range)) pages->protect(range, PROT_NONE);
}

bool uses_protection_keys() { return has_protection_keys.load(); }

}  // namespace softhca::preload::mapping_changes
