// What the linker makes of this library's own calls of four functions.
#include <unistd.h>

#include "preload/next.hpp"

/// It passes the hook on `syscall` by.
extern "C" SOFTHCA_EVERYDAY long __wrap_syscall(long number, long a, long b, long c, long d, long e,
                                                long f) {
  return SOFTHCA_NEXT(syscall)(number, a, b, c, d, e, f);
}

/// Under its own name the compiler would turn it into memmove.
extern "C" void libc_bcopy(const void* from, void* to, size_t size) noexcept asm("bcopy");

extern "C" void* libc_memset(void* to, int value, size_t size, size_t room) noexcept
    asm("__memset_chk");

// A sanitizer hooks these, and would take the adapter's copies for the program's. It does not see
// our locks, so it would report races.

extern "C" SOFTHCA_EVERYDAY void* __wrap_memmove(void* to, const void* from, size_t size) noexcept {
  libc_bcopy(from, to, size);
  return to;
}

extern "C" [[gnu::alias("__wrap_memmove")]] void* __wrap_memcpy(void*, const void*,
                                                                size_t) noexcept;

extern "C" SOFTHCA_EVERYDAY void* __wrap_memset(void* to, int value, size_t size) {
  return libc_memset(to, value, size, size);
}
