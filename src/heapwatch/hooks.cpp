// The hooks of libsofthca-strict.so: they tell the preload library of memory that comes and goes.
#include <dlfcn.h>
#include <malloc.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "heapwatch/watch.hpp"

#define SOFTHCA_HOOK extern "C" __attribute__((visibility("default")))

extern "C" {
__attribute__((visibility("default"))) constinit softhca::heapwatch::Watch softhca_heap_watch{};
extern void* libc_heap_end asm("__curbrk");
}

namespace softhca::heapwatch {
namespace {

/// The definition that a hook hides. dlsym may allocate, and copes with being refused.
template <class Function>
class Next {
 public:
  constexpr explicit Next(const char* name) : name_(name) {}

  Function* get() {
    [[gnu::tls_model("initial-exec")]] static thread_local constinit bool looking = false;
    if (found_.load(std::memory_order_relaxed) == nullptr && !looking) {
      looking = true;
      found_.store(::dlsym(RTLD_NEXT, name_), std::memory_order_relaxed);
      looking = false;
    }
    return reinterpret_cast<Function*>(found_.load(std::memory_order_relaxed));
  }

 private:
  const char* name_;
  std::atomic<void*> found_{nullptr};
};

constinit Next<void*(size_t)> next_malloc("malloc"), next_valloc("valloc"), next_pvalloc("pvalloc");
constinit Next<void*(size_t, size_t)> next_calloc("calloc"), next_memalign("memalign"),
    next_aligned_alloc("aligned_alloc");
constinit Next<int(void**, size_t, size_t)> next_posix_memalign("posix_memalign");
constinit Next<void*(void*, size_t)> next_realloc("realloc");
constinit Next<void(void*)> next_free("free");
constinit Next<void(int)> next_exit("_exit");

/// Another allocator may hand a freed block out again through calls that pass these hooks by.
constinit bool allocator_is_glibc = false;

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
/// Not sbrk(0): UCX's hook on that sets the break again, and so undoes another thread's growth.
std::uint64_t heap_end() { return address_of(std::atomic_ref(libc_heap_end).load()); }
Listener* listener() { return softhca_heap_watch.listener.load(std::memory_order_acquire); }
Listener* heap_listener(void* block) {
  return block != nullptr && allocator_is_glibc ? listener() : nullptr;
}

void* announced(void* block) {
  if (Listener* told = heap_listener(block)) {
    told->allocated(address_of(block), address_of(block) + ::malloc_usable_size(block));
  }
  return block;
}

template <class Function, class... Arguments>
void* allocate(Next<Function>& next, Arguments... arguments) {
  Function* function = next.get();
  return function != nullptr ? announced(function(arguments...)) : nullptr;
}

/// A block on its way back to glibc, which unmaps through calls that nobody can hook.
class Release {
 public:
  Release(Listener& told, void* block)
      : told_(told),
        begin_(address_of(block)),
        end_(begin_ + ::malloc_usable_size(block)),
        epoch_(softhca_heap_watch.epoch.load()),
        heap_end_(heap_end()) {
    constexpr size_t is_mmapped = 2;
    size_t size_and_flags = 0;
    std::memcpy(&size_and_flags, static_cast<char*>(block) - sizeof(size_t), sizeof(size_t));
    own_mapping_ = (size_and_flags & is_mmapped) != 0;
    told_.freeing(begin_, end_);
  }

  void finish() const {
    if (own_mapping_) told_.unmapped(begin_, end_, epoch_);
    const auto page = static_cast<std::uint64_t>(::getpagesize());
    const std::uint64_t kept = (heap_end() + page - 1) / page * page;
    if (kept < heap_end_) told_.unmapped(kept, heap_end_, epoch_);
  }

 private:
  Listener& told_;
  std::uint64_t begin_, end_, epoch_, heap_end_;
  bool own_mapping_ = false;
};

void announce_exit(int /*status*/, void* /*argument*/) {
  if (Listener* told = listener()) told->exiting();
}

const void* library_of(const void* address) {
  Dl_info found{};
  return ::dladdr(address, &found) != 0 ? found.dli_fbase : nullptr;
}

[[gnu::constructor]] void start() {
  // dlsym is not safe in a signal handler, and clears dlerror.
  next_exit.get();
  allocator_is_glibc =
      library_of(reinterpret_cast<void*>(next_free.get())) ==
          library_of(::dlsym(RTLD_NEXT, "gnu_get_libc_version")) &&
      library_of(::dlsym(RTLD_DEFAULT, "malloc")) == library_of(&allocator_is_glibc);
  // Registered this early, it runs after the destructors of all libraries.
  ::on_exit(announce_exit, nullptr);
}

}  // namespace
}  // namespace softhca::heapwatch

using namespace softhca::heapwatch;

SOFTHCA_HOOK void* malloc(size_t size) noexcept { return allocate(next_malloc, size); }
SOFTHCA_HOOK void* valloc(size_t size) noexcept { return allocate(next_valloc, size); }
SOFTHCA_HOOK void* pvalloc(size_t size) noexcept { return allocate(next_pvalloc, size); }
SOFTHCA_HOOK void* calloc(size_t count, size_t size) noexcept {
  return allocate(next_calloc, count, size);
}
SOFTHCA_HOOK void* memalign(size_t alignment, size_t size) noexcept {
  return allocate(next_memalign, alignment, size);
}
SOFTHCA_HOOK void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return allocate(next_aligned_alloc, alignment, size);
}

SOFTHCA_HOOK int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  const int error = next_posix_memalign.get()(block, alignment, size);
  if (error == 0) announced(*block);
  return error;
}

SOFTHCA_HOOK void* realloc(void* block, size_t size) noexcept {
  Listener* told = heap_listener(block);
  if (told == nullptr) return allocate(next_realloc, block, size);
  const Release release(*told, block);
  void* moved = allocate(next_realloc, block, size);
  if (moved == nullptr && size != 0) {
    announced(block);
  } else if (moved != block) {
    release.finish();
  }
  return moved;
}

SOFTHCA_HOOK void free(void* block) noexcept {
  if (Listener* told = heap_listener(block)) {
    const Release release(*told, block);
    next_free.get()(block);
    release.finish();
  } else if (auto* function = next_free.get()) {
    function(block);
  }
}

SOFTHCA_HOOK void _exit(int status) {
  announce_exit(status, nullptr);
  next_exit.get()(status);
  __builtin_unreachable();
}

SOFTHCA_HOOK void _Exit(int status) noexcept { _exit(status); }
