#include "preload/write_barrier.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

namespace softhca::preload {
namespace {

/// Every page is mapped and looked at while the other threads wait.
constexpr std::uint64_t longest_touched_range = 256ULL << 20;

template <class Argument>
bool ask(const UniqueFd& faults, unsigned long request, Argument argument) {
  return ::syscall(SYS_ioctl, faults.get(), request, &argument) == 0;
}

UniqueFd watch(AddressRange range, std::uint64_t mode, int flags) {
  UniqueFd faults(::syscall(SYS_userfaultfd, O_CLOEXEC | flags));
  const bool watching =
      faults && ask(faults, UFFDIO_API, uffdio_api{.api = UFFD_API}) &&
      ask(faults, UFFDIO_REGISTER, uffdio_register{{range.begin, range.size()}, mode});
  return watching ? std::move(faults) : UniqueFd();
}

/// Only a privileged process can make system calls wait too. For others, a call that reaches the
/// pages fails, so nobody else may be running.
UniqueFd hold_first_touches(AddressRange range) {
  if (UniqueFd faults = watch(range, UFFDIO_REGISTER_MODE_MISSING, 0)) return faults;
  if (!other_threads_asleep()) return {};
  return watch(range, UFFDIO_REGISTER_MODE_MISSING, UFFD_USER_MODE_ONLY);
}

UniqueFd hold_writes(AddressRange range) {
  if (range.size() > longest_touched_range) return {};
  UniqueFd faults = watch(range, UFFDIO_REGISTER_MODE_WP, 0);
  // A page that is absent cannot be protected.
  const bool held =
      faults && ::syscall(SYS_madvise, range.begin, range.size(), MADV_POPULATE_READ) == 0 &&
      ask(faults, UFFDIO_WRITEPROTECT,
          uffdio_writeprotect{{range.begin, range.size()}, UFFDIO_WRITEPROTECT_MODE_WP});
  return held ? std::move(faults) : UniqueFd();
}

}  // namespace

std::optional<WriteBarrier> WriteBarrier::raise(AddressRange range) {
  // A filter may answer a call that it does not expect by killing the process.
  if (::syscall(SYS_prctl, PR_GET_SECCOMP, 0L, 0L, 0L, 0L) != 0) return std::nullopt;
  const bool untouched = never_touched(range);
  UniqueFd faults = untouched ? hold_first_touches(range) : hold_writes(range);
  if (!faults || (untouched && !never_touched(range))) return std::nullopt;
  return WriteBarrier(std::move(faults), untouched);
}

}  // namespace softhca::preload
