// What every model needs to state its limits and read its provider's part of a command.
#pragma once

#include <initializer_list>

#include "base/bytes.hpp"
#include "softhca/reason.hpp"

namespace softhca::model {

/// For `Limits::qp_types`.
constexpr std::uint32_t bits_of(std::initializer_list<QpType> types) {
  std::uint32_t bits = 0;
  for (const QpType type : types) bits |= 1U << raw(type);
  return bits;
}

/// The parts of what `adapter::allocated_at` has joined.
struct Allocated {
  std::uint64_t address;
  ByteView provider;
};

inline Allocated allocated_in(ByteView data) {
  return {load_prefix<std::uint64_t>(data),
          data.subspan(std::min(data.size(), sizeof(Allocated::address)))};
}

template <class Command>
Result<Command> command_in(ByteView data) {
  if (data.size() < sizeof(Command)) {
    return refuse(reasons::ShortCommand{static_cast<std::uint32_t>(data.size()), sizeof(Command)});
  }
  return load<Command>(data.data());
}

}  // namespace softhca::model
