// Calls that change or lock mappings, and those that concern SIGBUS; by name or through `syscall`.
// A process that has opened no device goes straight on to libc.
#include <sys/mman.h>
#include <sys/shm.h>

#include <csignal>
#include <cstdarg>

#include "memory/bus_errors.hpp"
#include "preload/descriptors.hpp"
#include "preload/mapping_changes.hpp"
#include "preload/memory_locking.hpp"
#include "preload/next.hpp"
#include "preload/page_faults.hpp"
#include "preload/path_calls.hpp"
#include "preload/session.hpp"

using namespace softhca;
using namespace softhca::preload;
namespace bus_errors = memory::bus_errors;

namespace {

/// `follow(call)` is one of mapping_changes.
template <class Call, class Follow>
[[gnu::always_inline]] inline long changing(Call call, Follow follow) {
  return Session::current() == nullptr ? call() : follow(std::cref(call));
}

long as_number(const void* mapped) { return static_cast<long>(address_of(mapped)); }

[[gnu::always_inline]] inline long next_syscall(long number, long a, long b, long c, long d, long e,
                                                long f) {
  return SOFTHCA_NEXT(syscall)(number, a, b, c, d, e, f);
}

[[gnu::noinline]] long watched_syscall(long number, long a, long b, long c, long d, long e,
                                       long f) {
  const auto real = [&] { return next_syscall(number, a, b, c, d, e, f); };
  const mapping_changes::Call call = std::cref(real);
  const auto small = [](long argument) { return static_cast<int>(argument); };
  switch (number) {
    case SYS_mmap: return mapping_changes::map(a, b, small(c), small(d), small(e), f, call);
    case SYS_munmap: return mapping_changes::unmap(a, b, call);
    case SYS_mremap: return mapping_changes::remap(a, b, c, small(d), e, call);
    case SYS_madvise: return mapping_changes::advise(a, b, small(c), call);
    case SYS_mprotect: return mapping_changes::protect(a, b, small(c), -1, call);
    case SYS_pkey_mprotect: return mapping_changes::protect(a, b, small(c), small(d), call);
    case SYS_shmdt: return mapping_changes::detach(a, call);
    case SYS_mlockall: return lock_programs_memory(small(a));
    case SYS_userfaultfd: return note_userfaultfd(), call();
#ifdef SYS_dup2
    case SYS_dup2: return ::dup2(small(a), small(b));
#endif
    case SYS_dup3: return ::dup3(small(a), small(b), small(c));
    case SYS_close_range: return ::close_range(small(a), small(b), small(c));
    default: return descriptors::is_internal(small(a)) ? ::close(small(a)) : call();
  }
}

}  // namespace

// UCX and Open MPI overwrite the code that dlsym finds under these names. It has to be libc's, or
// we would miss the program's calls, and they would miss libc's own.
asm(".symver softhca_mmap, mmap@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_mmap, mmap64@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_munmap, munmap@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_madvise, madvise@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_mremap, mremap@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_mprotect, mprotect@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_shmdt, shmdt@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_syscall, syscall@" SOFTHCA_LIBC_VERSION);

SOFTHCA_HOOK void* softhca_mmap(void* start, size_t size, int protection, int flags, int fd,
                                off_t offset) noexcept {
  return pointer_to(changing(
      [&] { return as_number(SOFTHCA_NEXT(mmap)(start, size, protection, flags, fd, offset)); },
      [&](auto call) {
        return mapping_changes::map(address_of(start), size, protection, flags, fd, offset, call);
      }));
}

SOFTHCA_HOOK int softhca_munmap(void* start, size_t size) noexcept {
  return static_cast<int>(
      changing([&]() -> long { return SOFTHCA_NEXT(munmap)(start, size); },
               [&](auto call) { return mapping_changes::unmap(address_of(start), size, call); }));
}

SOFTHCA_HOOK int softhca_madvise(void* start, size_t size, int advice) noexcept {
  return static_cast<int>(changing(
      [&]() -> long { return SOFTHCA_NEXT(madvise)(start, size, advice); },
      [&](auto call) { return mapping_changes::advise(address_of(start), size, advice, call); }));
}

SOFTHCA_HOOK void* softhca_mremap(void* start, size_t old_size, size_t new_size, int flags,
                                  ...) noexcept {
  va_list arguments;
  va_start(arguments, flags);
  void* target =
      (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(arguments, void*) : nullptr;
  va_end(arguments);
  return pointer_to(changing(
      [&] { return as_number(SOFTHCA_NEXT(mremap)(start, old_size, new_size, flags, target)); },
      [&](auto call) {
        return mapping_changes::remap(address_of(start), old_size, new_size, flags,
                                      address_of(target), call);
      }));
}

SOFTHCA_HOOK int softhca_mprotect(void* start, size_t size, int protection) noexcept {
  return static_cast<int>(
      changing([&]() -> long { return SOFTHCA_NEXT(mprotect)(start, size, protection); },
               [&](auto call) {
                 return mapping_changes::protect(address_of(start), size, protection, -1, call);
               }));
}

SOFTHCA_HOOK int pkey_mprotect(void* start, size_t size, int protection, int key) noexcept {
  return static_cast<int>(mapping_changes::protect(address_of(start), size, protection, key, [&] {
    return long{SOFTHCA_NEXT(pkey_mprotect)(start, size, protection, key)};
  }));
}

SOFTHCA_HOOK int softhca_shmdt(const void* start) noexcept {
  return static_cast<int>(
      changing([&]() -> long { return SOFTHCA_NEXT(shmdt)(start); },
               [&](auto call) { return mapping_changes::detach(address_of(start), call); }));
}

SOFTHCA_HOOK int mlockall(int flags) noexcept { return lock_programs_memory(flags); }

SOFTHCA_HOOK int sigaction(int signal, const struct sigaction* action,
                           struct sigaction* former) noexcept {
  if (signal == SIGBUS) bus_errors::restore_programs_action();
  return SOFTHCA_NEXT(sigaction)(signal, action, former);
}

SOFTHCA_HOOK sighandler_t signal(int number, sighandler_t handler) noexcept {
  if (number == SIGBUS) bus_errors::restore_programs_action();
  return SOFTHCA_NEXT(signal)(number, handler);
}

SOFTHCA_HOOK int sigprocmask(int how, const sigset_t* mask, sigset_t* former) noexcept {
  bus_errors::forget_mask();
  return SOFTHCA_NEXT(sigprocmask)(how, mask, former);
}

SOFTHCA_HOOK int pthread_sigmask(int how, const sigset_t* mask, sigset_t* former) noexcept {
  bus_errors::forget_mask();
  return SOFTHCA_NEXT(pthread_sigmask)(how, mask, former);
}

/// Other calls are jumps, and leave no frame of ours on the stack for a `clone` to trip over.
SOFTHCA_HOOK long softhca_syscall(long number, long a, long b, long c, long d, long e, long f) {
  switch (number) {
    case SYS_mmap:
    case SYS_munmap:
    case SYS_mremap:
    case SYS_madvise:
    case SYS_mprotect:
    case SYS_pkey_mprotect:
    case SYS_shmdt:
    case SYS_mlockall:
    case SYS_userfaultfd:
#ifdef SYS_dup2
    case SYS_dup2:
#endif
    case SYS_dup3:
    case SYS_close:
    case SYS_close_range: return watched_syscall(number, a, b, c, d, e, f);
    case SYS_openat:
    case SYS_openat2:
    case SYS_statx:
      return path_syscall(number, static_cast<int>(a), reinterpret_cast<const char*>(pointer_to(b)),
                          c, d, e);
    default: return next_syscall(number, a, b, c, d, e, f);
  }
}
