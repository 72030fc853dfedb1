// The commands that a program writes to /dev/infiniband/rdma_cm.
#pragma once

#include "abi/ucma/device.hpp"

namespace softhca::ucma {

/// What the program's `write` leaves in its memory.
struct Response {
  std::uint64_t address = 0;
  Bytes bytes;
  /// See prefetched_answers.hpp.
  Bytes prefetched;
};

/// `written` is the header and the command; for SET_OPTION the option's value follows them.
/// `named` is the file whose descriptor a MIGRATE_ID names, if that is an rdma_cm file.
Result<Response> execute(Device& device, Channel& channel, ByteView written, Channel* named);

}  // namespace softhca::ucma
