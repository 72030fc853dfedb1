#include "preload/heap.hpp"

#include <sys/mman.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <new>

#include "base/bytes.hpp"
#include "base/system.hpp"
#include "preload/forks.hpp"

namespace softhca::preload {
namespace {

struct alignas(std::max_align_t) Block {
  std::size_t size;
  Block* next_free;
};

/// Larger blocks are mappings of their own. Smaller ones are recycled, and come in powers of two
/// or, since each QP has several small ones, in steps of a header's size.
constexpr std::size_t largest_pooled = 64 * std::size_t{1024};
constexpr std::size_t largest_stepped = 512;
constexpr std::size_t steps = largest_stepped / sizeof(Block);
constexpr std::size_t slab_size = 4 * largest_pooled;

constinit ProcessMutex mutex;
constinit std::array<Block*, steps + std::bit_width(largest_pooled) + 1> free_blocks{};
constinit std::span<std::byte> slab;

Block*& first_free(std::size_t size) {
  return free_blocks[size <= largest_stepped ? size / sizeof(Block) : steps + std::bit_width(size)];
}

std::byte* map(std::size_t size) {
  const long address =
      ::syscall(SYS_mmap, 0L, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
  // No exception may cross a hook.
  if (address == -1) std::abort();
  return pointer_to(address);
}

void* allocate(std::size_t wanted) {
  std::size_t size = wanted + sizeof(Block);
  if (size > largest_pooled) return new (map(size)) Block{size} + 1;
  size = size <= largest_stepped ? (size + sizeof(Block) - 1) / sizeof(Block) * sizeof(Block)
                                 : std::bit_ceil(size);
  const std::lock_guard lock(mutex);
  if (Block*& first = first_free(size); first != nullptr) {
    return std::exchange(first, first->next_free) + 1;
  }
  if (slab.size() < size) slab = {map(slab_size), slab_size};
  return new (std::exchange(slab, slab.subspan(size)).data()) Block{size} + 1;
}

void release(void* memory) {
  if (memory == nullptr) return;
  Block* block = static_cast<Block*>(memory) - 1;
  if (block->size > largest_pooled) {
    ::syscall(SYS_munmap, block, block->size);
    return;
  }
  const std::lock_guard lock(mutex);
  block->next_free = std::exchange(first_free(block->size), block);
}

}  // namespace

void reset_heap_in_child() {
  mutex.reset();
  free_blocks = {};
  slab = {};
}

}  // namespace softhca::preload

void* operator new(std::size_t size) { return softhca::preload::allocate(size); }
void operator delete(void* memory) noexcept { softhca::preload::release(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept {
  softhca::preload::release(memory);
}
