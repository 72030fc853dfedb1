// The bodies of the messages that concern a daemon as a process, rather than its adapters.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "abi/control/protocol.hpp"
#include "base/bytes.hpp"

namespace softhca::control {

/// In the directory of a strict fabric. It holds the seed.
inline constexpr const char* strict_file = "/strict";

/// The body of a `join` request. `run` has compared its description with the fabric's.
struct JoinTerms {
  /// If the fabric is idle, it ends without a reply, and so makes way for a new one.
  std::uint32_t prefers_new = 0;
  /// If it is in use, the reply is EEXIST.
  std::uint32_t contradicts = 0;
  /// The fabric no longer ends for want of users.
  std::uint32_t until_down = 0;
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

/// A reply with an errno, and its explanation for the command line.
inline Message refusal(int error, std::string_view text) {
  const ByteView bytes = std::as_bytes(std::span(text));
  return {.header = {.error = error}, .body = {bytes.begin(), bytes.end()}};
}

}  // namespace softhca::control
