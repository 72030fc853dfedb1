// glibc's allocator unmaps through calls that no hook sees, so keys learn of that from `free` and
// its kin. A process that has opened no device, or has another allocator, goes straight on.
#include <malloc.h>

#include <array>
#include <cstdlib>

#include "base/bytes.hpp"
#include "preload/mapping_changes.hpp"
#include "preload/next.hpp"
#include "preload/session.hpp"

/// glibc's copy of the end of its main heap.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void* __curbrk;

namespace softhca::preload {
namespace {

using memory::AddressRange;

/// The two words before a block.
using BlockHeader = std::array<std::size_t, 2>;

[[gnu::always_inline]] inline bool is_watching() {
  enum class Allocator : std::uint8_t { unknown, glibc, other };
  static constinit std::atomic<Allocator> known{};
  if (Session::current() == nullptr) return false;
  if (known.load(std::memory_order_relaxed) == Allocator::unknown) [[unlikely]] {
    known = is_next_in_libc("free") && !runs_under_valgrind() ? Allocator::glibc : Allocator::other;
  }
  return known.load(std::memory_order_relaxed) == Allocator::glibc;
}

std::byte* header_of(void* block) { return static_cast<std::byte*>(block) - sizeof(BlockHeader); }

/// Those of a large block that is a mapping of its own. Empty for one in a heap.
AddressRange own_pages_of(void* block) {
  constexpr std::size_t is_mmapped = 2;
  if (block == nullptr || (load<BlockHeader>(header_of(block))[1] & is_mmapped) == 0) return {};
  return memory::pages_around(
      {address_of(header_of(block)), address_of(block) + SOFTHCA_NEXT(malloc_usable_size)(block)});
}

template <class Call>
void unmapping(void* block, AddressRange pages, Call call) {
  const auto header = load<BlockHeader>(header_of(block));
  const auto with_header = [&] {
    // It may have been set aside with its page.
    store(header_of(block), header);
    call();
    return 0L;
  };
  mapping_changes::unmap(pages.begin, pages.size(), std::cref(with_header));
}

/// Only glibc knows beforehand whether it will shorten its heap, so those pages cannot be kept.
template <class Call>
void trimming(Call call) {
  const auto heap_end = [] { return address_of(std::atomic_ref(__curbrk).load()); };
  const std::uint64_t before = heap_end();
  call();
  if (const std::uint64_t after = heap_end(); after < before) [[unlikely]] {
    mapping_changes::trimmed({page_ceil(after), page_ceil(before)});
  }
}

[[gnu::noinline]] void free_watched(void* block) {
  const auto call = [&] { SOFTHCA_NEXT_ALLOCATOR(free)(block); };
  const AddressRange pages = own_pages_of(block);
  pages.empty() ? trimming(call) : unmapping(block, pages, call);
}

[[gnu::noinline]] void* realloc_watched(void* block, std::size_t size) {
  void* moved = nullptr;
  const auto call = [&] { moved = SOFTHCA_NEXT_ALLOCATOR(realloc)(block, size); };
  const AddressRange pages = own_pages_of(block);
  const std::uint64_t offset = address_of(block) - pages.begin;
  const auto remap = [&] {
    call();
    if (moved == nullptr) return pages;
    // Where `mremap` fails, glibc copies the block, perhaps into its heap.
    const AddressRange now = own_pages_of(moved);
    return address_of(moved) - now.begin == offset ? now : AddressRange{};
  };
  if (pages.empty()) {
    trimming(call);
  } else if (size == 0) {
    unmapping(block, pages, call);
  } else {
    mapping_changes::relocate(pages, std::cref(remap));
  }
  return moved;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

// What dlsym finds under these names has to go with its `malloc`.
asm(".symver softhca_free, free@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_realloc, realloc@" SOFTHCA_LIBC_VERSION);
asm(".symver softhca_malloc_trim, malloc_trim@" SOFTHCA_LIBC_VERSION);

SOFTHCA_HOOK void softhca_free(void* block) noexcept {
  if (is_watching()) return free_watched(block);
  SOFTHCA_NEXT_ALLOCATOR(free)(block);
}

SOFTHCA_HOOK void* softhca_realloc(void* block, size_t size) noexcept {
  if (is_watching()) return realloc_watched(block, size);
  return SOFTHCA_NEXT_ALLOCATOR(realloc)(block, size);
}

SOFTHCA_HOOK int softhca_malloc_trim(size_t spare) noexcept {
  int trimmed = 0;
  const auto call = [&] { trimmed = SOFTHCA_NEXT_ALLOCATOR(malloc_trim)(spare); };
  is_watching() ? trimming(call) : call();
  return trimmed;
}
