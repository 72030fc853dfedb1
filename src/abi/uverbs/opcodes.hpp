// The opcodes of ibv_post_send.
#pragma once

#include <optional>

#include "base/bytes.hpp"
#include "softhca/types.hpp"

namespace softhca::uverbs {

/// Empty if enum ibv_wr_opcode has no such value, or no adapter here has the operation.
constexpr std::optional<Opcode> opcode_of(std::uint32_t value) {
  constexpr std::uint32_t flush = 14, atomic_write = 15;
  if (value <= raw(Opcode::large_send)) return static_cast<Opcode>(value);
  if (value == flush) return Opcode::flush;
  return value == atomic_write ? std::optional(Opcode::atomic_write) : std::nullopt;
}

}  // namespace softhca::uverbs
