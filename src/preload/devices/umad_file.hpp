// The program's side of /dev/infiniband/umadN. These return -1 and set errno when they fail.
#pragma once

#include "preload/descriptors.hpp"

namespace softhca::preload {

ssize_t write_umad(const OpenFile& file, const void* bytes, std::size_t size);
/// It may wait, and is a cancellation point.
ssize_t read_umad(int fd, const OpenFile& file, void* bytes, std::size_t size);

/// Whether the request is one of the device's own, and not one that any descriptor takes.
bool is_umad_request(unsigned long request);
int control_umad(const OpenFile& file, unsigned long request, void* argument);

}  // namespace softhca::preload
