// What makes an event descriptor readable: a pipe with a token byte for each queued event.
// Waiting for a token gives poll, O_NONBLOCK, signals and cancellation their usual meaning, and the
// pipe hangs up when the daemon dies. The events themselves stay in a queue that can be purged.
#pragma once

#include "base/system.hpp"

namespace softhca::control {

class Readiness {
 public:
  static Result<Readiness> create();

  /// The program's end. There is one.
  UniqueFd take_reader() { return std::move(reader_); }
  /// Open for reading too, so that writing never raises SIGPIPE. It never blocks.
  [[nodiscard]] int writer() const { return writer_.get(); }

  /// False if that is no descriptor.
  static bool add_token(int writer);
  void take_tokens(std::size_t count);

  /// For a queue that only the caller changes.
  void added() const { add_token(writer()); }
  void removed(std::size_t remaining);
  /// For a descriptor whose reads fail from now on, and so must never block.
  void keep_a_token() const;

 private:
  UniqueFd reader_;
  UniqueFd writer_;
};

}  // namespace softhca::control
