// Defining a hook, and calling the definition that it hides.
//
// Rules for hooks: keep errno; allocate nothing for calls that are not ours; and hold no object
// with a destructor across a cancellation point, since the program's unwinder cannot run the
// clean-up code of this library's private C++ runtime.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>

#include "base/placement.hpp"

#define SOFTHCA_HOOK extern "C" __attribute__((visibility("default"))) SOFTHCA_EVERYDAY

/// A pointer to the next definition of a declared function, as in `SOFTHCA_NEXT(close)(fd)`.
#define SOFTHCA_NEXT(function) \
  (reinterpret_cast<decltype(&::function)>(::softhca::preload::Next<#function>::address()))
/// The same, also if that has no default version, as in glibc's libc_malloc_debug.so.
#define SOFTHCA_NEXT_ALLOCATOR(function) \
  (reinterpret_cast<decltype(&::function)>(::softhca::preload::Next<#function, true>::address()))

/// A hook with this as a version that is not its default one binds the program's calls, and dlsym
/// passes it over.
#ifdef __x86_64__
#define SOFTHCA_LIBC_VERSION "GLIBC_2.2.5"
#else
#define SOFTHCA_LIBC_VERSION "GLIBC_2.17"
#endif

namespace softhca::preload {

/// Null if there is none. Keeps errno. For libc's functions it does without dlsym, which is not
/// safe in a signal handler and clears dlerror.
void* find_next_definition(const char* name, bool any_version = false);
/// The same, which it also stores.
void* find_next_definition(const char* name, bool any_version, std::atomic<void*>& cache);
/// Whether the next definition, of any version, is libc's.
bool is_next_in_libc(const char* name);
bool runs_under_valgrind();

template <std::size_t Size>
struct SymbolName {
  // NOLINTNEXTLINE(google-explicit-constructor,modernize-avoid-c-arrays)
  constexpr SymbolName(const char (&literal)[Size]) { std::copy_n(literal, Size, text.data()); }
  std::array<char, Size> text{};
};

/// Looked up on first use, since most processes call few hooks.
template <SymbolName Name, bool AnyVersion = false>
class Next {
 public:
  [[gnu::always_inline]] static void* address() {
    void* known = cache.load(std::memory_order_relaxed);
    return known != nullptr ? known : find_next_definition(Name.text.data(), AnyVersion, cache);
  }

 private:
  static inline constinit std::atomic<void*> cache{nullptr};
};

}  // namespace softhca::preload
