// A key's translation, as an adapter's own cache would hold it.
#pragma once

#include "memory/reach.hpp"

namespace softhca::memory {

/// It stands for one bearer and one kind of access, and holds for the era of the lease slot in
/// which the key was claimed. All zero grants nothing.
class CachedKey {
 public:
  CachedKey() = default;
  /// `extent` is what the key has just resolved to, by pointer.
  CachedKey(Lkey key, const Extent& extent) : key_(key) {
    const KeyEntry& region = *extent.region;
    const std::uint64_t block = extent.address - extent.address % Space::contiguous_bytes;
    const std::uint64_t begin = std::max({block, region.address, region.shared_pages.begin});
    const std::uint64_t end = std::min(
        {block + Space::contiguous_bytes, region.address + region.length, region.shared_pages.end});
    size_ = static_cast<std::uint32_t>(end - begin);
    iova_ = region.iova + (begin - region.address);
    pointer_ = extent.direct - (extent.address - begin);
  }

  [[nodiscard]] bool grants(const Segment& bytes) const {
    const std::uint64_t offset = bytes.address - iova_;
    return bytes.key == key_ && offset < size_ && offset + bytes.length <= size_;
  }
  [[nodiscard]] std::byte* at(std::uint64_t iova) const { return pointer_ + (iova - iova_); }

 private:
  Lkey key_{};
  std::uint32_t size_ = 0;
  std::uint64_t iova_ = 0;
  std::byte* pointer_ = nullptr;
};

}  // namespace softhca::memory
