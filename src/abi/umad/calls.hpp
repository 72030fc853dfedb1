// How a program's ioctl, read or write on a umad device reaches the daemon: each as a `write_file`
// request whose body starts with a Call, and whose reply's body starts with an Outcome.
#pragma once

#include "abi/control/protocol.hpp"
#include "base/result.hpp"

namespace softhca::umad {

enum class Operation : std::uint32_t {
  enable_pkey,
  register_agent,
  register_agent2,
  unregister_agent,
  write,
  read,
};

struct Call {
  Operation operation{};
  /// Of the bytes that come with it; for a read, of the program's buffer.
  std::uint32_t size = 0;
};

/// A call that fails may still give bytes to the program.
struct Outcome {
  std::int32_t error = 0;
  std::uint32_t size = 0;
};

/// Of one read or write: the largest RMPP message, with its header.
inline constexpr std::size_t max_transfer = (16U << 20) + 64;
/// More travel in a file of their own.
inline constexpr std::size_t max_inline_bytes = 16U << 10;

template <class Head>
Result<> put(control::Message& message, const Head& head, ByteView bytes) {
  message.body = to_bytes(head);
  if (bytes.size() <= max_inline_bytes) {
    message.body.insert(message.body.end(), bytes.begin(), bytes.end());
    return {};
  }
  SOFTHCA_LET(file, make_shared_file("softhca-mad", bytes.size()));
  if (::syscall(SYS_pwrite64, file.get(), bytes.data(), bytes.size(), 0L) != std::ssize(bytes)) {
    return refuse(reasons::SystemError{ENOMEM});
  }
  message.descriptors.push_back(std::move(file));
  return {};
}

/// The bytes that `put` was given.
template <class Head>
Result<Bytes> bytes_of(const control::Message& message) {
  const std::size_t size = load_prefix<Head>(message.body).size;
  SOFTHCA_TRY(at_most(Quantity::message_size, size, max_transfer));
  if (message.body.size() == sizeof(Head) + size) {
    return Bytes(message.body.begin() + sizeof(Head), message.body.end());
  }
  if (message.descriptors.empty())
    return refuse(reasons::InvalidValue{Quantity::message_size, size});
  Bytes bytes(size);
  if (::syscall(SYS_pread64, message.descriptors[0].get(), bytes.data(), size, 0L) !=
      std::ssize(bytes)) {
    return refuse(reasons::SystemError{EIO});
  }
  return bytes;
}

}  // namespace softhca::umad
