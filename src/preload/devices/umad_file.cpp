#include "preload/devices/umad_file.hpp"

#include <rdma/ib_user_mad.h>

#include "abi/umad/calls.hpp"
#include "preload/next.hpp"
#include "preload/session.hpp"

namespace softhca::preload {
namespace {

using umad::Operation;

int refuse_call(int error) {
  errno = error;
  return -1;
}

/// Gives the number of bytes that the daemon has put into `out`.
Result<std::size_t> exchange_with_daemon(const OpenFile& file, Operation operation, ByteView in,
                                         std::span<std::byte> out) {
  // The child of a fork has none of its parent's agents.
  if (file.id == control::FileId::none) return refuse(reasons::DeviceFailed{});
  SOFTHCA_TRY(at_most(Quantity::message_size, in.size(), umad::max_transfer));
  const std::size_t size = operation == Operation::read ? out.size() : in.size();
  control::Message request{.header = {.request = control::Request::write_file, .file = file.id}};
  SOFTHCA_TRY(umad::put(request, umad::Call{operation, static_cast<std::uint32_t>(size)}, in));
  const std::lock_guard lock(Session::mutex());
  SOFTHCA_LET(session, Session::join());
  SOFTHCA_LET(reply, session->call(request));
  SOFTHCA_LET(bytes, umad::bytes_of<umad::Outcome>(reply));
  std::copy_n(bytes.begin(), std::min(bytes.size(), out.size()), out.begin());
  const std::int32_t error = load_prefix<umad::Outcome>(reply.body).error;
  if (error != 0) return refuse(reasons::SystemError{error});
  return bytes.size();
}

[[gnu::noinline]] ssize_t call_umad(const OpenFile& file, Operation operation, ByteView in,
                                    std::span<std::byte> out) {
  const int saved = errno;
  const Result<std::size_t> size = exchange_with_daemon(file, operation, in, out);
  errno = size ? saved : size.error().error_number();
  return size ? static_cast<ssize_t>(*size) : -1;
}

}  // namespace

ssize_t write_umad(const OpenFile& file, const void* bytes, std::size_t size) {
  if (bytes == nullptr) return refuse_call(EFAULT);
  const ByteView written(static_cast<const std::byte*>(bytes), size);
  return call_umad(file, Operation::write, written, {}) < 0 ? -1 : static_cast<ssize_t>(size);
}

ssize_t read_umad(int fd, const OpenFile& file, void* bytes, std::size_t size) {
  if (size < sizeof(ib_user_mad_hdr_old)) return refuse_call(EINVAL);
  if (bytes == nullptr) return refuse_call(EFAULT);
  if (file.id == control::FileId::none) return refuse_call(EIO);
  const std::span buffer(static_cast<std::byte*>(bytes), std::min(size, umad::max_transfer));
  for (;;) {
    char token = 0;
    const ssize_t tokens = SOFTHCA_NEXT(read)(fd, &token, sizeof token);
    if (tokens <= 0) return tokens == 0 ? refuse_call(EIO) : -1;
    // Another thread may have had the token's message.
    const ssize_t taken = call_umad(file, Operation::read, {}, buffer);
    if (taken >= 0 || errno != EAGAIN) return taken;
  }
}

bool is_umad_request(unsigned long request) { return _IOC_TYPE(request) == RDMA_IOCTL_MAGIC; }

int control_umad(const OpenFile& file, unsigned long request, void* argument) {
  Operation operation{};
  switch (static_cast<unsigned>(request)) {
    case IB_USER_MAD_ENABLE_PKEY: operation = Operation::enable_pkey; break;
    case IB_USER_MAD_REGISTER_AGENT: operation = Operation::register_agent; break;
    case IB_USER_MAD_REGISTER_AGENT2: operation = Operation::register_agent2; break;
    case IB_USER_MAD_UNREGISTER_AGENT: operation = Operation::unregister_agent; break;
    default: return refuse_call(ENOTTY);
  }
  const std::span bytes(static_cast<std::byte*>(argument), _IOC_SIZE(request));
  if (argument == nullptr && !bytes.empty()) return refuse_call(EFAULT);
  return call_umad(file, operation, bytes, bytes) < 0 ? -1 : 0;
}

}  // namespace softhca::preload
