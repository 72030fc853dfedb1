// What a key grants: the checks between a request and the memory that it names.
#pragma once

#include <span>

#include "base/result.hpp"
#include "base/shared_lock.hpp"
#include "memory/commons.hpp"
#include "memory/indirect_keys.hpp"
#include "memory/payload.hpp"
#include "memory/spaces.hpp"

namespace softhca::memory {

constexpr Claim claim_on_key(std::uint32_t adapter, std::uint32_t key) {
  return Claim{adapter << 24 | index_of_key(key)};
}

/// An entry of a gather or scatter list.
struct Segment {
  std::uint64_t address;
  std::uint32_t length;
  Lkey key;
};

/// Who presents a key.
struct Bearer {
  KeyUse use;
  Domain domain;
  Qpn qp;
};

struct WindowBind {
  /// For requests that do not say which type they expect.
  static constexpr WindowType either_type{};

  WindowType type;
  /// Its index names the window; its tag is the new one.
  Rkey window;
  Lkey region;
  Access access;
  std::uint64_t address;
  std::uint64_t length;
};

struct AtomicOperation {
  bool compares;
  std::uint64_t compare;
  std::uint64_t swap_or_add;
};

/// Asks that earlier writes to a range, or to its whole region, be placed.
struct Flush {
  /// `flush_global`, `flush_persistent` or both.
  Access placement;
  bool whole_region;
  std::uint32_t length;
};

/// One thread's means of executing requests, for as long as it holds the lease.
struct Executor {
  Commons& commons;
  Spaces& spaces;
  const Locker& locker;
  Lease& lease;
};

/// One adapter's keys in an executor's hands. Extents are good until the lease is renewed.
class Reach {
 public:
  Reach(Executor& executor, KeyTable& keys, std::uint32_t adapter)
      : executor_(executor), keys_(keys), adapter_(adapter) {}

  /// The usual case: a region's key that grants the access.
  bool resolve_region(Domain domain, std::uint32_t key, Access wanted, std::uint64_t address,
                      std::uint32_t length, Extent& extent) {
    const KeyEntry* entry = find(key);
    return entry != nullptr && entry->kind == KeyKind::region && entry->domain == domain &&
           allows(entry->access, wanted) && entry->covers(address, length) &&
           locate(*entry, address, length, extent);
  }

  Result<> resolve(const Bearer& bearer, std::uint32_t key, Access wanted, std::uint64_t address,
                   std::uint32_t length, Extent& extent) {
    if (resolve_region(bearer.domain, key, wanted, address, length, extent)) [[likely]] {
      return {};
    }
    return resolve_window_or_refuse(bearer, key, wanted, address, length, extent);
  }

  /// Resolves `length` bytes of a list, from `offset` on, into as many `extents` as it has entries.
  Result<> resolve(const Bearer& bearer, std::span<const Segment> list, Access wanted,
                   std::uint64_t offset, std::uint32_t length, Extent* extents) {
    for (const Segment& segment : list) {
      if (length == 0) break;
      if (offset >= segment.length) {
        offset -= segment.length;
        continue;
      }
      const auto size =
          static_cast<std::uint32_t>(std::min<std::uint64_t>(length, segment.length - offset));
      SOFTHCA_TRY(
          resolve(bearer, raw(segment.key), wanted, segment.address + offset, size, *extents++));
      length -= size;
      offset = 0;
    }
    return {};
  }

  /// The word's former value. Refuses with Busy or MemoryUnreachable.
  Result<std::uint64_t> apply(const Extent& word, const AtomicOperation& operation);
  /// The same for a word of 4 or 8 bytes, with two big-endian masks of that size: the bits that are
  /// swapped, or from which an addition carries nothing on; and the bits that are compared.
  Result<std::uint64_t> apply(const Extent& word, const AtomicOperation& operation,
                              const Payload& masks);

  /// Replaces the word in one piece. Refuses as `apply` does.
  Result<> replace(const Extent& word, std::uint64_t value);
  /// Writes are visible once they are done, so a flush only has to be allowed.
  Result<> check_flush(const Bearer& bearer, Rkey key, std::uint64_t address, const Flush& flush);

  /// Whether it is the lkey of a region that has another rkey.
  bool is_only_local(std::uint32_t key);
  /// Whether a peer's access gets zeros in place of a refusal: see KeyTable::answers_fences.
  [[nodiscard]] bool is_fence(Domain domain, std::uint32_t key, Access wanted,
                              std::uint64_t address, std::uint32_t length) const {
    return wanted == Access::remote_read && address == 0 && length == sizeof(std::uint64_t) &&
           key <= UINT16_MAX && keys_.answers_fences[raw(domain) % domain_capacity];
  }
  [[nodiscard]] Chance chance() const { return executor_.commons.placement; }

  /// These refuse with Busy while an access through the key is under way: repeat the call.
  Result<> bind_window(const Bearer& bearer, WindowBind bind);
  Result<> invalidate_window(const Bearer& bearer, Rkey key);
  Result<> change_key(const Bearer& bearer, const KeyChange& change,
                      std::span<const Segment> segments);

  /// False if the region's process is out of reach.
  bool locate(const KeyEntry& region, std::uint64_t iova, std::uint32_t length, Extent& extent) {
    Space* space = executor_.spaces.find(region.owner);
    if (space == nullptr) return false;
    find_extent(region, *space, iova, length, extent);
    return true;
  }

 private:
  struct PartsCheck {
    KeyUse use;
    Access wanted;
    std::uint32_t parts = 0;
  };

  KeyEntry* find(std::uint32_t key) {
    KeyEntry& entry = keys_[index_of_key(key)];
    // A dead key is not claimed, or whoever waits for its users would wait for this one too.
    if (key == 0 || entry.key.load(std::memory_order_relaxed) != key) return nullptr;
    executor_.lease.claim(claim_on_key(adapter_, key));
    return entry.key.load() == key ? &entry : nullptr;
  }

  Result<> resolve_window_or_refuse(const Bearer& bearer, std::uint32_t key, Access wanted,
                                    std::uint64_t address, std::uint32_t length, Extent& extent);
  Result<> resolve_indirect(const KeyEntry& indirect, KeyUse use, Access wanted,
                            std::uint64_t address, std::uint32_t length, Extent& extent);
  Result<> check_parts(const KeyEntry& indirect, AddressRange bytes, PartsCheck& check,
                       unsigned depth);
  const KeyEntry* find(const Bearer& bearer, std::uint32_t key);
  Result<> revoke(KeyEntry& window);

  Executor& executor_;
  KeyTable& keys_;
  std::uint32_t adapter_;
};

/// Makes a window unusable and lets go of its region.
void unbind(KeyTable& keys, KeyEntry& window);

}  // namespace softhca::memory
