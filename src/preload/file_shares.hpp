// Having the daemon open the shared files that regions lie in, so that peers can map them.
// This process never opens one for access itself: closing that would drop its fcntl locks.
#pragma once

#include <map>

#include "memory/mappings/address_map.hpp"

namespace softhca::preload {

class Session;

/// All calls need the session's mutex.
class FileShares {
 public:
  explicit FileShares(Session& session) : session_(session) {}

  /// None unless the area is a shared mapping of a file in memory that has a path or a descriptor.
  memory::FileId take(const memory::Area& area, bool writable);
  void release(memory::FileId id);

 private:
  struct Share {
    std::uint64_t device, inode, size;
    bool writable;
    std::size_t regions;
  };

  Session& session_;
  std::map<memory::FileId, Share> shares_;
};

}  // namespace softhca::preload
