// The checks of strict mode, and the names that switch them.
#pragma once

#include <array>
#include <string_view>

#include "softhca/ids.hpp"

namespace softhca {

enum class Check : std::uint8_t {
  send_buffer,
  delay,
  shuffle,
  rnr,
  write_order,
  relaxed_order,
  fence,
  poison,
  lost_memory,
  dereg,
  address_handle,
  read_depth,
  notify,
  error_fields,
  cq_size,
  memlock,
  default_memlock,
  lid,
  keys,
  privilege,
  machine,
  portability,
  leaks,
};

inline constexpr std::array<std::string_view, raw(Check::leaks) + 1> check_names{
    "send-buffer",    "delay",           "shuffle", "rnr",          "write-order",
    "relaxed-order",  "fence",           "poison",  "lost-memory",  "dereg",
    "address-handle", "read-depth",      "notify",  "error-fields", "cq-size",
    "memlock",        "default-memlock", "lid",     "keys",         "privilege",
    "machine",        "portability",     "leaks"};

/// All zero is a fabric that is not strict.
class Checks {
 public:
  /// Those of a plain `--strict`.
  static constexpr Checks usual() {
    Checks checks;
    checks.bits_ = ~0U;
    checks.set(Check::write_order, false);
    checks.set(Check::default_memlock, false);
    return checks;
  }

  /// True in strict mode, even with every check switched off.
  [[nodiscard]] constexpr bool strict() const { return bits_ != 0; }
  [[nodiscard]] constexpr bool has(Check check) const { return (bits_ >> raw(check) & 1) != 0; }
  constexpr void set(Check check, bool on) {
    bits_ = on ? bits_ | 1U << raw(check) : bits_ & ~(1U << raw(check));
  }

 private:
  std::uint32_t bits_ = 0;
};

}  // namespace softhca
