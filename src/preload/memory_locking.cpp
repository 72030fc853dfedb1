#include "preload/memory_locking.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "memory/mappings/address_map.hpp"

namespace softhca::preload {
namespace {

using memory::AddressRange;

/// `ours` is sorted.
std::vector<AddressRange> programs_mappings(const std::vector<AddressRange>& ours) {
  std::vector<AddressRange> ranges;
  memory::AddressMap map(open_file("/proc/thread-self/maps", O_RDONLY));
  for (const memory::Area& area : map.areas_in(memory::all_addresses)) {
    AddressRange rest = area.range;
    for (const AddressRange own : ours) {
      if (!own.overlaps(rest)) continue;
      if (rest.begin < own.begin) ranges.push_back({rest.begin, own.begin});
      rest.begin = own.end;
    }
    if (!rest.empty()) ranges.push_back(rest);
  }
  return ranges;
}

/// Sets errno if not. Beyond the limit it takes a capability, which only the kernel can judge.
bool may_lock(std::uint64_t size) {
  rlimit allowed{};
  ::getrlimit(RLIMIT_MEMLOCK, &allowed);
  if (size <= allowed.rlim_cur) return true;
  const auto trial = Mapping::anonymous(size);
  return trial && ::syscall(SYS_mlock2, trial->data(), size, MLOCK_ONFAULT) == 0;
}

}  // namespace

int lock_programs_memory(int flags) {
  std::vector<AddressRange> ours;
  Mapping::for_each_large([&](std::uint64_t begin, std::uint64_t end) {
    ours.push_back({begin, end});
  });
  if (ours.empty() || (flags & ~(MCL_FUTURE | MCL_ONFAULT)) != MCL_CURRENT) {
    return static_cast<int>(::syscall(SYS_mlockall, flags));
  }
  const int saved = errno;
  std::ranges::sort(ours, {}, &AddressRange::begin);
  std::uint64_t total = 0;
  for (const AddressRange range : programs_mappings(ours)) total += range.size();
  if (!may_lock(total)) return -1;
  // Only this call ends an earlier MCL_FUTURE.
  ::syscall(SYS_munlockall);
  if ((flags & MCL_FUTURE) != 0 && ::syscall(SYS_mlockall, flags & ~MCL_CURRENT) != 0) return -1;
  // Like the real call, it passes over pages that cannot be filled.
  for (const AddressRange range : programs_mappings(ours)) {
    ::syscall(SYS_mlock2, range.begin, range.size(),
              (flags & MCL_ONFAULT) != 0 ? MLOCK_ONFAULT : 0);
  }
  errno = saved;
  return 0;
}

}  // namespace softhca::preload
