#include "preload/devices/device_files.hpp"

#include <fcntl.h>
#include <poll.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_cm.h>
#include <sys/ioctl.h>

#include <string>

#include "abi/control/device_nodes.hpp"
#include "abi/uverbs/methods.hpp"
#include "model/catalog.hpp"
#include "preload/daemon_death.hpp"
#include "preload/devices/event_readers.hpp"
#include "preload/devices/ucma_file.hpp"
#include "preload/devices/umad_file.hpp"
#include "preload/devices/uverbs_file.hpp"
#include "preload/devices/verb_faults.hpp"
#include "preload/explanations.hpp"
#include "preload/interposer/interposer.hpp"
#include "preload/next.hpp"
#include "preload/page_faults.hpp"
#include "preload/recording/recording.hpp"
#include "preload/session.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload {
namespace {

using control::FileId;
using control::Message;
using control::Request;

/// A signal handler that interrupts a command must not wait for the locks that its thread holds.
[[gnu::tls_model("initial-exec")]] thread_local constinit volatile bool in_command = false;

ssize_t fail_with(int error) {
  errno = error;
  return -1;
}

/// Runs `work`, which gives a Result of a number, as a system call would.
template <class Work>
[[gnu::noinline]] ssize_t as_system_call(Work work) {
  if (in_command) return fail_with(EDEADLK);
  const int saved = errno;
  in_command = true;
  const auto result = work();
  in_command = false;
  errno = result ? saved : result.error().error_number();
  return result ? static_cast<ssize_t>(*result) : -1;
}

Result<Message> open_node(Session& session, std::string_view name) {
  const ByteView body = std::as_bytes(std::span(name));
  return session.call(
      {.header = {.request = Request::open_file}, .body = {body.begin(), body.end()}});
}

OpenFile file_named(std::string_view node_name) {
  if (const auto index = control::uverbs_index_of(node_name)) {
    return {.kind = FileKind::uverbs, .adapter = *index};
  }
  if (const auto node = control::mad_node_of(node_name)) {
    return {.kind = node->is_issm ? FileKind::issm : FileKind::umad, .adapter = node->index};
  }
  return {.kind = FileKind::rdma_cm, .user = ::geteuid()};
}

void add_token(Session& session, const OpenFile& channel) {
  session.engine().surroundings().signal(adapter::ChannelId{channel.channel});
}

void close_file(Session& session, const OpenFile& file) {
  if (file.id == FileId::none) return;
  static_cast<void>(session.call({.header = {.request = Request::close_file, .file = file.id}}));
  if (file.kind == FileKind::uverbs) {
    release_uverbs(session, file.id);
    for (const OpenFile& channel : descriptors::channels_of(file.id)) add_token(session, channel);
  }
  if (file.kind == FileKind::completion_channel)
    session.forget_channel(adapter::ChannelId{file.channel});
}

/// A context that came by fork has none of the parent's objects, but can make its own.
Result<OpenFile> make_own(Session& session, int fd, OpenFile file) {
  if (file.id != FileId::none) return file;
  // Another thread may have been first.
  file = descriptors::find(fd).value_or(file);
  if (file.id != FileId::none) return file;
  SOFTHCA_LET(reply, open_node(session, std::string(control::uverbs_node_prefix) +
                                            std::to_string(file.adapter)));
  file.id = reply.header.other_file;
  if (!model::get(session.adapter(file.adapter).model).identity().allocates_queues) {
    descriptors::set_id(file, file.id);
    return file;
  }
  // The provider must map its new queues from this process's file, and not from the parent's.
  const long flags = (::syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0;
  if (reply.descriptors.empty() || ::syscall(SYS_dup3, reply.descriptors[0].get(), fd, flags) < 0) {
    close_file(session, file);
    return refuse(reasons::SystemError{EMFILE});
  }
  descriptors::remember(fd, file);
  return file;
}

/// Of a thread whose descriptor another has closed. Linux goes on waiting, but ends the wait for a
/// completion event with the context.
ssize_t wait_without_descriptor(const OpenFile& file) {
  if (file.kind != FileKind::completion_channel) return ::pause();
  while (descriptors::is_open(file.context)) {
    if (::poll(nullptr, 0, 50) < 0) return -1;
  }
  return 0;
}

/// As `read` of one byte. A cancellation point.
ssize_t wait_for_token(int fd, const OpenFile& file) {
  if (face_daemons_death()) return 0;
  char token = 0;
  explanations::begin_wait(file);
  const ssize_t tokens = SOFTHCA_NEXT(read)(fd, &token, sizeof token);
  explanations::end_wait();
  if (face_daemons_death()) return 0;
  if (tokens != 0) return tokens;
  // The pipe also hangs up when another thread closes the descriptor.
  const auto now = descriptors::find(fd);
  return now && now->inode == file.inode ? 0 : wait_without_descriptor(file);
}

/// Empty if the event has been purged.
Result<Bytes> take_async_event(Session& session, const OpenFile& file) {
  const std::lock_guard lock(Session::mutex());
  static_cast<void>(Session::join());
  const auto reply = session.call({.header = {.request = Request::read_file, .file = file.id}});
  if (reply) return reply->body;
  if (reply.error().error_number() == EAGAIN) return Bytes{};
  if (!reply.error().is<reasons::DeviceFailed>() || file.kind == FileKind::model_events) {
    return refuse(reasons::DeviceFailed{});
  }
  // The daemon has gone. That is one last event, and from then on an error.
  descriptors::set_id(file, FileId::none);
  return to_bytes(ib_uverbs_async_event_desc{.event_type = raw(EventType::device_fatal)});
}

/// For a completion channel that has had a token and no event.
bool has_lost_device(Session& session, const OpenFile& file) {
  if (!descriptors::is_open(file.context)) {
    // For the next reader.
    add_token(session, file);
    return true;
  }
  const adapter::AdapterState& state = session.adapter(file.adapter);
  // Only these can be removed. Soft-RoCE is the one model that is no PCI function.
  if (!state.is_virtual() && model::get(state.model).identity().pci_vendor != 0) return false;
  const std::lock_guard lock(Session::mutex());
  const auto reply = session.call({.header = {.request = Request::read_file, .file = file.id}});
  return !reply && reply.error().error_number() == EIO;
}

/// A full pipe loses tokens. So the reader of a long backlog fills it up again, and by the time
/// that all events fit, each has its token.
void replace_lost_tokens(Session& session, int fd, const OpenFile& file) {
  const auto page = static_cast<long>(page_size());
  const long waiting = session.sample_cq_backlog(file.adapter, adapter::ChannelId{file.channel});
  if (waiting < page / 4) return;
  // The page that is being read takes no more.
  const long room = std::max(::syscall(SYS_fcntl, fd, F_GETPIPE_SZ) - page, page / 2);
  int tokens = 0;
  if (waiting < room - page || ::syscall(SYS_ioctl, fd, FIONREAD, &tokens) != 0) return;
  for (; tokens < std::min(waiting, room); ++tokens) add_token(session, file);
}

/// After a token has been read, or the pipe has hung up. 0: wait again.
Result<std::size_t> take_event(int fd, const OpenFile& file, bool hung_up,
                               std::span<std::byte> to) {
  Session* session = Session::current();
  Bytes event;
  if (file.kind != FileKind::completion_channel) {
    SOFTHCA_LET(taken, take_async_event(*session, file));
    event = std::move(taken);
  } else if (const auto cq =
                 session->take_cq_event(file.adapter, adapter::ChannelId{file.channel})) {
    event = to_bytes(ib_uverbs_comp_event_desc{*cq});
    replace_lost_tokens(*session, fd, file);
  } else if (!hung_up && has_lost_device(*session, file)) {
    return refuse(reasons::DeviceFailed{});
  }
  if (event.empty() && hung_up) return refuse(reasons::DeviceFailed{});
  if (event.size() > to.size()) return refuse(reasons::SystemError{ENOSPC});
  std::ranges::copy(event, to.begin());
  return event.size();
}

ssize_t send_cm_command(const OpenFile& file, ByteView written, UnreadEvents unread) {
  return as_system_call([&]() -> Result<std::size_t> {
    const std::lock_guard lock(Session::mutex());
    SOFTHCA_LET(session, Session::join());
    const Instant began = recording::time_for_verb();
    const Result<> result = write_ucma(*session, file, written, unread);
    recording::called(verb_faults::cm_verb_of(load_prefix<rdma_ucm_cmd_hdr>(written).cmd), {},
                      began, result);
    SOFTHCA_TRY(explanations::of_command(*session, file, written, result));
    return written.size();
  });
}

ssize_t take_cm_event(int fd, const OpenFile& file, ByteView written) {
  note_event_reader(file.id);
  ssize_t result = 0;
  // The token's event may have been purged meanwhile.
  while ((result = wait_for_token(fd, file)) >= 0 &&
         (result = send_cm_command(file, written, UnreadEvents::purge)) < 0 && errno == EAGAIN) {
  }
  return result;
}

ssize_t give_cm_command(const OpenFile& file, ByteView written) {
  const int saved = errno;
  while (destroys_cm_id(written) && is_read_by_another_thread(file.id)) {
    const ssize_t result = send_cm_command(file, written, UnreadEvents::refuse);
    if (result >= 0 || errno != EBUSY) return result;
    wait_for_event_reader(file.id);
    errno = saved;
  }
  return send_cm_command(file, written, UnreadEvents::purge);
}

/// Linux serves the descriptor only under the credentials that opened it, and a child has its own.
[[gnu::noinline]] ssize_t refuse_other_credentials(const OpenFile& file, ByteView written) {
  // A child that tidies up what it has inherited does no harm.
  if (!destroys_cm_id(written)) {
    explanations::say(
        std::string(
            "an rdma_cm call failed with EACCES, as on Linux: its event channel was made before ") +
        (file.inherited ? "fork" : "the process changed its user") +
        "\n  call rdma_create_event_channel afterwards");
  }
  return fail_with(EACCES);
}

ssize_t write_cm_command(int fd, const OpenFile& file, ByteView written) {
  if (file.inherited || file.user != ::geteuid()) return refuse_other_credentials(file, written);
  return asks_for_cm_event(written) ? take_cm_event(fd, file, written)
                                    : give_cm_command(file, written);
}

/// `encoded` is for the explanation of a command that could not be decoded.
Result<> give_command(int fd, const OpenFile& file, ByteView encoded,
                      const Result<uverbs::Command>& command) {
  if (command) fault_region_in(command->request);
  const auto execute = [&]() -> Result<> {
    const std::lock_guard lock(Session::mutex());
    SOFTHCA_LET(session, Session::join());
    SOFTHCA_LET(own, make_own(*session, fd, file));
    const Instant began = recording::time_for_verb();
    const auto call = command && began != Instant{}
                          ? verb_faults::name_call(*session, own, *command)
                          : verb_faults::NamedCall{};
    const Result<> result =
        command ? write_uverbs(*session, fd, own, *command) : Result<>(refuse(command.error()));
    recording::called(call.verb, call.qp, began, result);
    // It is the post that is explained, and not its doorbell.
    if (command && std::holds_alternative<uverbs::RingSendQueue>(command->request)) return result;
    return explanations::of_command(*session, own, encoded, result);
  };
  return strict::is_on && command ? strict::oversee_command(fd, file, *command, execute)
                                  : execute();
}

Result<> give_method(int fd, const OpenFile& file, void* message) {
  Session* session = Session::current();
  if (session == nullptr) {
    const std::lock_guard lock(Session::mutex());
    SOFTHCA_LET(joined, Session::join());
    session = joined;
  }
  const adapter::Model& model = model::get(session->adapter(file.adapter).model);
  SOFTHCA_LET(encoded, uverbs::gather(message, model));
  Result<uverbs::Command> command = uverbs::decode(encoded, model);
  if (!command) return give_command(fd, file, encoded, command);
  if (std::holds_alternative<uverbs::Nothing>(command->request)) return {};
  Bytes response(command->response.core_size + command->response.provider_size);
  command->response.address = address_of(response.data());
  if (const Result<> given = give_command(fd, file, encoded, command); !given) {
    return refuse(reasons::SystemError{uverbs::scatter_refusal(*command, given.error(), message)});
  }
  uverbs::scatter(*command, response, message);
  return {};
}

std::size_t event_size_of(const OpenFile& file) {
  switch (file.kind) {
    case FileKind::async_events: return sizeof(ib_uverbs_async_event_desc);
    case FileKind::completion_channel: return sizeof(ib_uverbs_comp_event_desc);
    case FileKind::model_events: return file.channel;
    default: return 0;
  }
}

}  // namespace

Result<int> adopt_file(Session& session, Message& reply, OpenFile file) {
  file.id = reply.header.other_file;
  if (reply.descriptors.empty() || !descriptors::remember(reply.descriptors[0].get(), file)) {
    close_file(session, file);
    return refuse(reasons::SystemError{EMFILE});
  }
  return reply.descriptors[0].release();
}

int open_device(std::string_view node_name, int flags) {
  close_orphans();
  const auto try_to_open = [&]() -> Result<int> {
    const std::lock_guard lock(Session::mutex());
    SOFTHCA_LET(session, Session::join());
    SOFTHCA_LET(reply, open_node(*session, node_name));
    SOFTHCA_LET(fd, adopt_file(*session, reply, file_named(node_name)));
    if ((flags & O_CLOEXEC) == 0) ::syscall(SYS_fcntl, fd, F_SETFD, 0);
    if ((flags & O_NONBLOCK) != 0) ::syscall(SYS_fcntl, fd, F_SETFL, O_NONBLOCK);
    return fd;
  };
  for (;;) {
    const auto fd = static_cast<int>(as_system_call(try_to_open));
    if (fd >= 0 || errno != EAGAIN || (flags & O_NONBLOCK) != 0) return fd;
    // An issm device has one holder at a time, and the next waits.
    if (::poll(nullptr, 0, 20) < 0) return -1;
  }
}

std::optional<dev_t> device_number_of(int fd) {
  const auto file = descriptors::find(fd);
  if (file && file->kind == FileKind::uverbs) return control::uverbs_device_number(file->adapter);
  if (file && file->kind == FileKind::rdma_cm) return control::rdma_cm_device_number();
  if (file && (file->kind == FileKind::umad || file->kind == FileKind::issm)) {
    return control::mad_device_number({file->adapter, file->kind == FileKind::issm});
  }
  return std::nullopt;
}

std::optional<ssize_t> write_file(int fd, const void* bytes, std::size_t size) {
  // Commands come in runs, so one that looks right for a file that has just confirmed itself is
  // taken at its word.
  const std::optional<OpenFile> recent = descriptors::find_recent(fd);
  const std::optional<OpenFile> file = recent ? recent : descriptors::find(fd);
  if (!file) return std::nullopt;
  const auto is_stale = [&] { return recent && !descriptors::find(fd); };
  const ByteView written{static_cast<const std::byte*>(bytes), bytes != nullptr ? size : 0};
  if (file->kind == FileKind::uverbs && bytes != nullptr) {
    const Result<uverbs::Command> command = uverbs::decode(written);
    if (!command && is_stale()) return std::nullopt;
    if (command && interposer::serve_doorbell(*file, command->request)) return size;
    return as_system_call(
        [&] { return give_command(fd, *file, written, command).map([&] { return size; }); });
  }
  if (!(file->kind == FileKind::rdma_cm && is_cm_command(written)) && is_stale())
    return std::nullopt;
  if (file->kind == FileKind::umad) return write_umad(*file, bytes, size);
  if (file->kind != FileKind::uverbs && file->kind != FileKind::rdma_cm) return fail_with(EINVAL);
  return bytes != nullptr ? write_cm_command(fd, *file, written) : fail_with(EFAULT);
}

std::optional<int> call_method(int fd, void* message) {
  std::optional<OpenFile> file = descriptors::find_recent(fd);
  if (!file) file = descriptors::find(fd);
  if (!file || file->kind != FileKind::uverbs) return std::nullopt;
  return as_system_call([&] { return give_method(fd, *file, message).map([] { return 0; }); });
}

ssize_t read_file(int fd, const OpenFile& file, void* bytes, std::size_t size) {
  if (file.kind == FileKind::umad) return read_umad(fd, file, bytes, size);
  if (event_size_of(file) == 0) return fail_with(EINVAL);
  if (file.id == FileId::none) return fail_with(EIO);
  if (size < event_size_of(file)) return fail_with(EINVAL);
  for (;;) {
    const ssize_t tokens = wait_for_token(fd, file);
    if (tokens < 0) return -1;
    const ssize_t taken = as_system_call([&] {
      return take_event(fd, file, tokens == 0, {static_cast<std::byte*>(bytes), size});
    });
    if (taken != 0) return taken;
  }
}

int vacate_descriptor(int fd) {
  return static_cast<int>(as_system_call([&]() -> Result<int> {
    Session* session = Session::current();
    if (session == nullptr) return refuse(reasons::SystemError{EBUSY});
    return session->vacate(fd).map([] { return 0; });
  }));
}

void close_orphans() {
  const int saved = errno;
  as_system_call([]() -> Result<int> {
    for (const OpenFile& file : descriptors::take_orphans()) {
      if (strict::is_on) strict::forget(file.id);
      const std::lock_guard lock(Session::mutex());
      if (Session::current() == nullptr) continue;
      if (const auto session = Session::join()) close_file(**session, file);
    }
    return 0;
  });
  errno = saved;
}

}  // namespace softhca::preload
