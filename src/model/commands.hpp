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

template <class Command>
Result<Command> command_in(ByteView data) {
  if (data.size() < sizeof(Command)) {
    return refuse(reasons::ShortCommand{static_cast<std::uint32_t>(data.size()), sizeof(Command)});
  }
  return load<Command>(data.data());
}

}  // namespace softhca::model
