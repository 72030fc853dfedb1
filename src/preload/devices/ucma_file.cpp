// Adds to a command what only the program can reach: an option's value, and another descriptor.
#include "preload/devices/ucma_file.hpp"

#include <fcntl.h>

#include "abi/ucma/prefetched_answers.hpp"
#include "preload/devices/verb_faults.hpp"
#include "preload/explanations.hpp"
#include "preload/session.hpp"

namespace softhca::preload {
namespace {

void append_option(Bytes& body, const rdma_ucm_set_option& command) {
  // The daemon refuses a command whose value is missing.
  if (command.optval == 0 || command.optlen > ucma::max_option_size) return;
  const std::byte* value = pointer_to(command.optval);
  body.insert(body.end(), value, value + command.optlen);
}

/// The peer may change an id at any time, but cannot expect that to show any sooner than this.
constexpr Duration answer_lifetime = std::chrono::microseconds(500);

Result<> respond(std::uint64_t address, ByteView response) {
  if (!response.empty() && address == 0) return refuse(reasons::BadMemory{0, false});
  std::ranges::copy(response, pointer_to(address));
  return {};
}

/// False if the daemon has to be asked.
bool respond_from(const Session::PrefetchedAnswers& prefetched, const rdma_ucm_cmd_hdr& header,
                  ByteView command) {
  // The two commands have the same form.
  static_assert(offsetof(rdma_ucm_query, id) == offsetof(rdma_ucm_init_qp_attr, id) &&
                offsetof(rdma_ucm_query, option) == offsetof(rdma_ucm_init_qp_attr, qp_state));
  if (command.size() != sizeof(rdma_ucm_query)) return false;
  const auto query = load<rdma_ucm_query>(command.data());
  const auto answer = ucma::find_answer(prefetched.answers, {header.cmd, query.id, query.option});
  return answer && answer->size() <= header.out && monotonic_now() < prefetched.until &&
         respond(query.response, *answer);
}

}  // namespace

bool is_cm_command(ByteView written) {
  const auto header = load_prefix<rdma_ucm_cmd_hdr>(written);
  return header.cmd <= ucma::write_event_command && header.in != 0 &&
         sizeof header + header.in == written.size();
}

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
  SOFTHCA_TRY(verb_faults::check_cm(session, header.cmd));
  const ByteView whole = written.first(sizeof header + header.in);
  const ByteView command = whole.subspan(sizeof header);
  Session::PrefetchedAnswers& prefetched = session.prefetched;
  if (prefetched.file == file.id && respond_from(prefetched, header, command)) return {};
  // Any other command may change the answers.
  prefetched.file = control::FileId::none;

  control::Message request{.header = {.request = control::Request::write_file, .file = file.id},
                           .body = {whole.begin(), whole.end()}};
  if (header.cmd == RDMA_USER_CM_CMD_SET_OPTION) {
    append_option(request.body, load_prefix<rdma_ucm_set_option>(command));
  } else if (header.cmd == RDMA_USER_CM_CMD_MIGRATE_ID) {
    const auto fd = static_cast<int>(load_prefix<rdma_ucm_migrate_id>(command).fd);
    const auto named = descriptors::find(fd);
    if (!named && (::syscall(SYS_fcntl, fd, F_GETFD) < 0 || descriptors::is_internal(fd))) {
      return refuse(reasons::UnknownHandle{ObjectKind::cm_channel, static_cast<std::uint32_t>(fd)});
    }
    if (named) request.header.other_file = named->id;
  } else if (unread == UnreadEvents::refuse) {
    request.body.push_back(ucma::spare_unread_events);
  }
  const Instant asked_at = monotonic_now();
  SOFTHCA_LET(reply, session.call(request));

  const auto prefix = load_prefix<ucma::ReplyPrefix>(reply.body);
  const ByteView rest = ByteView(reply.body).subspan(sizeof prefix);
  prefetched.file = file.id;
  prefetched.until = asked_at + answer_lifetime;
  prefetched.answers.assign(rest.begin() + prefix.size, rest.end());
  if (header.cmd == RDMA_USER_CM_CMD_GET_EVENT) {
    explanations::of_cm_event(session, rest.first(prefix.size));
  }
  return respond(prefix.address, rest.first(prefix.size));
}

}  // namespace softhca::preload
