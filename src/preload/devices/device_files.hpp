// Opening, using and closing the fabric's descriptors, on behalf of the hooks.
// Those that return a number return -1 and set errno when they fail.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string_view>

#include "preload/descriptors.hpp"

namespace softhca::preload {

class Session;

/// Opens /dev/infiniband/`node_name`.
int open_device(std::string_view node_name, int flags);
std::optional<dev_t> device_number_of(int fd);
/// RDMA_VERBS_IOCTL. Empty if the descriptor is not a uverbs device.
std::optional<int> call_method(int fd, void* message);

// These two may wait, and are cancellation points.
/// Empty if the descriptor is not the fabric's.
std::optional<ssize_t> write_file(int fd, const void* bytes, std::size_t size);
ssize_t read_file(int fd, const OpenFile& file, void* bytes, std::size_t size);

/// Has the daemon close the files that have lost their last descriptor. Keeps errno.
void close_orphans();

/// See Session::vacate. Returns 0 or -1.
int vacate_descriptor(int fd);

/// Gives the program the descriptor of the file that `reply` brings. With the session's mutex held.
Result<int> adopt_file(Session& session, control::Message& reply, OpenFile file);

}  // namespace softhca::preload
