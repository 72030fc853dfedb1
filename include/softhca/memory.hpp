// Memory regions and windows of the embedded API.
#pragma once

#include <span>

#include "softhca/handle.hpp"
#include "softhca/work.hpp"

namespace softhca {

class ProtectionDomain;

/// Everything that a region can allow.
inline constexpr Access full_access = Access::local_write | remote_access | Access::bind_window;

/// What a re-registration changes.
struct RegionChange {
  /// The caller's memory, which must outlive the region.
  std::optional<std::span<std::byte>> memory;
  const ProtectionDomain* domain = nullptr;
  std::optional<Access> access;
};

/// Registered memory. A window that is bound to it keeps it alive.
class Region : public embedded::Handle<embedded::RegionState> {
 public:
  using Handle::Handle;

  [[nodiscard]] std::span<std::byte> bytes() const;
  [[nodiscard]] Lkey lkey() const;
  [[nodiscard]] Rkey rkey() const;

  /// Offsets and lengths are checked when a request uses them, not here.
  [[nodiscard]] Segment segment(std::size_t offset, std::uint32_t length) const;
  [[nodiscard]] RemotePlace remote(std::size_t offset = 0) const;

  /// The keys stay the same. Refused while a window is bound.
  Result<> reregister(const RegionChange& change) const;
};

class Window : public embedded::Handle<embedded::WindowState> {
 public:
  using Handle::Handle;

  /// For `SendRequest::bind`. Each call gives the window's next key.
  [[nodiscard]] WindowBinding binding(const Region& region, std::size_t offset, std::size_t length,
                                      Access access) const;
};

}  // namespace softhca
