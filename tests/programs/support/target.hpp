// For tests of registered memory: this process as the target of another one's operations.
#pragma once

#include "programs/support/pair.hpp"

namespace programs {

/// Those whose line in the process's maps has this text.
std::size_t count_mappings(const std::string& name = "", pid_t process = ::getpid());
std::size_t count_descriptors();

class Target {
 public:
  Target() { peer.connect(side.qp); }

  Owned<ibv_mr> expose(Bytes bytes, unsigned access = full_access) const {
    return side.device.register_memory(bytes, access);
  }

  /// The peer writes, or reads and checks, the pattern of `seed`.
  ibv_wc_status peer_writes(Remote where, std::size_t length, std::size_t seed);
  bool peer_reads(Remote where, std::size_t length, std::size_t seed);

  /// Moves data in and out of `bytes`, a part of `region`, by operations of both ends.
  void exercise(const ibv_mr& region, Bytes bytes, Caller caller = Caller::current());
  /// Registers them for as long as that takes.
  void exercise(Bytes bytes, Caller caller = Caller::current()) {
    exercise(*expose(bytes), bytes, caller);
  }

  Peer peer;
  Side side;
};

}  // namespace programs
