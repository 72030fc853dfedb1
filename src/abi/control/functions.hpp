// Asking for another number of virtual functions, or for another view of the P_Keys for one.
//
// map_pkey             Body: PkeyMapping.
// set_functions        Body: FunctionCount.
// open_function_count  Body: the inode of an `sriov_numvfs`, as 64 bits. Reply: a socket that
//                      stands in for the open file. Each datagram is a write, so those that no hook
//                      sees count too. Only `outcome_query` is answered: with the errno of the
//                      first write that has failed since the last query, or 0, as 32 bits.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace softhca::control {

struct FunctionCount {
  std::array<char, 64> device{};
  std::uint32_t count = 0;
};

struct PkeyMapping {
  static constexpr std::uint16_t none = UINT16_MAX;

  std::array<char, 64> device{};
  std::uint32_t port = 0;
  std::uint16_t index = 0;
  /// In the physical function's table.
  std::uint16_t row = none;
};

inline constexpr std::string_view outcome_query = "\377outcome?";

}  // namespace softhca::control
