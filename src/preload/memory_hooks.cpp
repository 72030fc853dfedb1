// Calls that mean something else on shared pages than on the private ones that the program made.
// Such pages become private again first, and their regions go on by system call.
#include <sys/mman.h>

#include <cstdarg>

#include "preload/next.hpp"
#include "preload/session.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload {
namespace {

/// MADV_DONTNEED_LOCKED, of Linux 5.18.
constexpr int dont_need_even_locked = 24;

void make_private(const void* start, std::size_t size) {
  Session* session = Session::current();
  const AddressRange range{address_of(start), page_ceil(address_of(start) + size)};
  if (session == nullptr || range.begin % page_size() != 0 || range.empty() ||
      !session->ledger().may_have_remapped(range)) {
    return;
  }
  const int saved = errno;
  const std::lock_guard lock(Session::mutex());
  if (session->ledger().has_remapped(range)) {
    static_cast<void>(session->call(
        {.header = {.request = control::Request::forget_mapping}, .body = to_bytes(range)}));
    session->ledger().give_up(range);
  }
  errno = saved;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

// UCX and Open MPI overwrite the code that dlsym finds under these names. It has to be libc's, or
// we would miss the program's calls, and they would miss libc's own. A version that is not the
// default one binds the program's calls, and dlsym passes it over.
#ifdef __x86_64__
#define SOFTHCA_LIBC_VERSION "GLIBC_2.2.5"
#else
#define SOFTHCA_LIBC_VERSION "GLIBC_2.17"
#endif
asm(".symver softhca_madvise, madvise@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_mremap, mremap@" SOFTHCA_LIBC_VERSION);

SOFTHCA_HOOK int softhca_madvise(void* start, size_t size, int advice) noexcept {
  if (advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_REMOVE ||
      advice == MADV_WIPEONFORK || advice == dont_need_even_locked) {
    make_private(start, size);
  }
  return SOFTHCA_NEXT(madvise)(start, size, advice);
}

SOFTHCA_HOOK void* softhca_mremap(void* start, size_t old_size, size_t new_size, int flags,
                                  ...) noexcept {
  va_list arguments;
  va_start(arguments, flags);
  void* target =
      (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(arguments, void*) : nullptr;
  va_end(arguments);
  make_private(start, old_size);
  void* moved = SOFTHCA_NEXT(mremap)(start, old_size, new_size, flags, target);
  if (strict::is_on && moved != MAP_FAILED)
    strict::remapped(start, old_size, moved == start ? new_size : 0);
  return moved;
}
