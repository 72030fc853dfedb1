// A ConnectX keeps a QP's read depths as logarithms, and has only some static rates.
#pragma once

#include <algorithm>
#include <bit>

#include "softhca/types.hpp"

namespace softhca::model::connectx {

inline void round_depths(QpChange& change) {
  for (auto* depth : {&change.initiator_depth, &change.responder_depth}) {
    if (depth->value_or(0) != 0) *depth = std::bit_ceil(**depth);
  }
}

inline void round_rates(QpChange& change, std::uint8_t (&supported)(std::uint8_t rate)) {
  const auto round = [&](Address& address) {
    address.static_rate = supported(address.static_rate);
  };
  if (change.address) round(*change.address);
  if (change.alternate_path) round(change.alternate_path->address);
}

/// It has no way to say 0 but to turn the operations off.
inline void report_depths(QpAttributes& attributes) {
  if (attributes.state == QpState::reset) return;
  if (attributes.responder_depth == 0) attributes.access = attributes.access & Access::remote_write;
  attributes.initiator_depth = std::max<std::uint8_t>(attributes.initiator_depth, 1);
  attributes.responder_depth = std::max<std::uint8_t>(attributes.responder_depth, 1);
}

}  // namespace softhca::model::connectx
