// Replies that bring descriptors.
#pragma once

#include <unistd.h>

#include "abi/control/lifetime.hpp"
#include "base/result.hpp"
#include "base/system.hpp"

namespace softhca::control {

inline Result<> add_copies(Message& reply, std::initializer_list<int> descriptors) {
  for (const int fd : descriptors) {
    if (!reply.descriptors.emplace_back(duplicate(fd))) return refuse_with_errno();
  }
  return {};
}

/// For `status` and `inspect`, whose answers may be too long for a body: a DaemonIdentity, and a
/// file with the `contents`.
inline Result<> reply_with_file(Message& reply, ByteView contents) {
  SOFTHCA_LET(file, make_shared_file("softhca-report", contents.size()));
  if (::pwrite(file.get(), contents.data(), contents.size(), 0) < 0) return refuse_with_errno();
  reply.descriptors.push_back(std::move(file));
  reply.body = to_bytes(DaemonIdentity{::getpid()});
  return {};
}

}  // namespace softhca::control
