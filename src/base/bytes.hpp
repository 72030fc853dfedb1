// Plain structs to and from bytes, without aliasing or alignment traps.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

namespace softhca {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

template <class Plain>
Plain load(const std::byte* from) {
  static_assert(std::is_trivially_copyable_v<Plain>);
  Plain value;
  std::memcpy(static_cast<void*>(&value), from, sizeof value);
  return value;
}

template <class Plain>
void store(std::byte* to, const Plain& value) {
  static_assert(std::is_trivially_copyable_v<Plain>);
  std::memcpy(to, &value, sizeof value);
}

/// As much of a `Plain` as `from` holds; the rest is zero.
template <class Plain>
Plain load_prefix(ByteView from) {
  static_assert(std::is_trivially_copyable_v<Plain>);
  Plain value{};
  std::copy_n(from.data(), std::min(from.size(), sizeof value),
              reinterpret_cast<std::byte*>(&value));
  return value;
}

template <class Plain>
ByteView bytes_in(const Plain& value) {
  static_assert(std::is_trivially_copyable_v<Plain>);
  return std::as_bytes(std::span(&value, 1));
}

template <class Plain>
Bytes to_bytes(const Plain& value) {
  const ByteView view = bytes_in(value);
  return {view.begin(), view.end()};
}

inline std::uint64_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

/// Only for addresses of this process.
inline std::byte* pointer_to(std::uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace softhca
