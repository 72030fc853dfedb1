// Adds to a command what only the program can reach: an option's value, and another descriptor.
#include "preload/ucma_file.hpp"

#include "abi/ucma/abi.hpp"
#include "preload/session.hpp"

namespace softhca::preload {
namespace {

void append_option(Bytes& body, const rdma_ucm_set_option& command) {
  // The daemon refuses a command whose value is missing.
  if (command.optval == 0 || command.optlen > ucma::max_option_size) return;
  const std::byte* value = pointer_to(command.optval);
  body.insert(body.end(), value, value + command.optlen);
}

}  // namespace

bool asks_for_cm_event(ByteView written) {
  return written.size() >= sizeof(rdma_ucm_cmd_hdr) + sizeof(rdma_ucm_get_event) &&
         load_prefix<rdma_ucm_cmd_hdr>(written).cmd == RDMA_USER_CM_CMD_GET_EVENT;
}

bool destroys_cm_id(ByteView written) {
  return load_prefix<rdma_ucm_cmd_hdr>(written).cmd == RDMA_USER_CM_CMD_DESTROY_ID;
}

Result<> write_ucma(Session& session, const OpenFile& file, ByteView written, UnreadEvents unread) {
  const auto header = load_prefix<rdma_ucm_cmd_hdr>(written);
  if (written.size() < sizeof header + header.in || header.in > ucma::max_command_size) {
    return refuse(reasons::InvalidValue{Quantity::command_size, written.size()});
  }
  const ByteView whole = written.first(sizeof header + header.in);
  const ByteView command = whole.subspan(sizeof header);
  control::Message request{.header = {.request = control::Request::write_file, .file = file.id},
                           .body = {whole.begin(), whole.end()}};
  if (header.cmd == RDMA_USER_CM_CMD_SET_OPTION) {
    append_option(request.body, load_prefix<rdma_ucm_set_option>(command));
  } else if (header.cmd == RDMA_USER_CM_CMD_MIGRATE_ID) {
    const auto fd = static_cast<int>(load_prefix<rdma_ucm_migrate_id>(command).fd);
    if (const auto named = descriptors::find(fd)) request.header.other_file = named->id;
  } else if (unread == UnreadEvents::refuse) {
    request.body.push_back(ucma::spare_unread_events);
  }
  SOFTHCA_LET(reply, session.call(request));

  const auto address = load_prefix<std::uint64_t>(reply.body);
  const ByteView response = ByteView(reply.body).subspan(sizeof address);
  if (!response.empty() && address == 0) return refuse(reasons::BadMemory{0, false});
  std::ranges::copy(response, pointer_to(address));
  return {};
}

}  // namespace softhca::preload
