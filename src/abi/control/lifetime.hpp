// The bodies of the messages that concern a daemon as a process, rather than its adapters.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/bytes.hpp"

namespace softhca::control {

/// The start of a `join` request. A description of the wanted adapters follows, which the daemon
/// only compares with its own. If they differ and the fabric is idle, it ends without a reply.
struct JoinTerms {
  /// Whether a fabric in use with other adapters is refused: EEXIST, with its description.
  std::uint32_t exact = 0;
};

/// The body of a successful reply to `join` and `status`.
struct DaemonIdentity {
  std::int32_t pid = 0;
};

inline std::string_view text_in(ByteView body) {
  return {reinterpret_cast<const char*>(body.data()), body.size()};
}

inline void append_text(Bytes& body, std::string_view text) {
  const ByteView bytes = std::as_bytes(std::span(text));
  body.insert(body.end(), bytes.begin(), bytes.end());
}

}  // namespace softhca::control
