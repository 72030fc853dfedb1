#include "preload/explanations.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <csignal>

#include "abi/control/recording.hpp"
#include "abi/ucma/abi.hpp"
#include "abi/uverbs/requests.hpp"
#include "preload/environment.hpp"
#include "preload/recording/recording.hpp"
#include "preload/session.hpp"

namespace softhca::preload::explanations {
namespace {

constexpr std::size_t max_message_bytes = 8192;

[[gnu::tls_model("initial-exec")]] thread_local constinit unsigned failed_commands = 0;

constinit control::WaitTable waits{};
[[gnu::tls_model("initial-exec")]] thread_local constinit control::Wait* own_wait = nullptr;

/// A thread keeps its slot until it ends, which it may do by being cancelled in the wait.
control::Wait* take_wait_slot() {
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  static constinit std::optional<pthread_key_t> key;
  ::pthread_once(&once, [] {
    const auto give_back = [](void* slot) {
      own_wait = nullptr;
      static_cast<control::Wait*>(slot)->kind = control::Wait::Kind::none;
      std::atomic_ref(static_cast<control::Wait*>(slot)->taken).store(0);
    };
    if (pthread_key_t made{}; ::pthread_key_create(&made, give_back) == 0) key = made;
  });
  for (control::Wait& slot : waits) {
    const std::atomic_ref taken(slot.taken);
    if (!key || taken.load() != 0 || taken.exchange(1) != 0) continue;
    ::pthread_setspecific(*key, &slot);
    return &slot;
  }
  return nullptr;
}

/// A reader that has gone must not end the program with a SIGPIPE that it did not cause.
void write_to_standard_error(ByteView text) {
  // A program that has closed it may have been given the number for a device.
  if (text.empty() || descriptors::mark_of(STDERR_FILENO) != descriptors::Mark::none) return;
  const std::uint64_t broken_pipe = 1ULL << (SIGPIPE - 1);
  std::uint64_t blocked = 0;
  ::syscall(SYS_rt_sigprocmask, SIG_BLOCK, &broken_pipe, &blocked, sizeof blocked);
  long written = 0;
  while (!text.empty() && (written >= 0 || errno == EINTR)) {
    written = ::syscall(SYS_write, STDERR_FILENO, text.data(), text.size());
    text = text.subspan(std::max(written, 0L));
  }
  if (written < 0 && errno == EPIPE) {
    const timespec at_once{};
    ::syscall(SYS_rt_sigtimedwait, &broken_pipe, nullptr, &at_once, sizeof broken_pipe);
  }
  ::syscall(SYS_rt_sigprocmask, SIG_SETMASK, &blocked, nullptr, sizeof blocked);
}

/// The structs have padding and empty optionals, which valgrind would report as the program's
/// fault. To it, bytes that the kernel has written are defined.
void define_for_valgrind(Session& session, Bytes& bytes) {
  const adapter::Site& site = session.engine().site();
  const int memory = site.spaces.find(site.locker.self)->handles().memory_file.get();
  ::syscall(SYS_pread64, memory, bytes.data(), bytes.size(), address_of(bytes.data()));
}

control::Message request_for(Session& session, Topic topic, ByteView fields, ByteView rest) {
  control::Message request{
      .header = {.request = control::Request::explain},
      .body = to_bytes(control::ExplainHeader{session.engine().site().locker.self, topic})};
  request.body.insert(request.body.end(), fields.begin(), fields.end());
  request.body.insert(request.body.end(), rest.begin(), rest.end());
  define_for_valgrind(session, request.body);
  return request;
}

}  // namespace

void introduce(Session& session) {
  // The threads of a fork's parent are not here.
  for (control::Wait& slot : waits) slot.kind = control::Wait::Kind::none;
  control::Introduction introduction{.waits = address_of(&waits), .quiet = is_quiet()};
  std::vector<UniqueFd> files;
  if (UniqueFd copy = duplicate(STDERR_FILENO)) files.push_back(std::move(copy));
  const auto place = control::RunLogPlace::in(kept_variable(control::run_log_variable));
  if (UniqueFd log =
          place ? open_file(place->path.data(), O_RDWR | O_APPEND | O_NONBLOCK) : UniqueFd()) {
    introduction.run = place->run;
    introduction.has_run_log = 1;
    introduction.traced = recording::start(session);
    files.push_back(std::move(log));
  }
  control::Message request = request_for(session, Topic::introduction, bytes_in(introduction), {});
  request.descriptors = std::move(files);
  static_cast<void>(session.look_up(request));
}

void say(std::string_view text) {
  const std::string line = "softhca: " + std::string(text) + "\n";
  const int saved = errno;
  if (!is_quiet()) write_to_standard_error(std::as_bytes(std::span(line)));
  errno = saved;
}

void ask(Session& session, Topic topic, ByteView fields, ByteView rest) {
  const int saved = errno;
  if (const auto reply = session.look_up(request_for(session, topic, fields, rest))) {
    write_to_standard_error(reply->body);
  } else if (static constinit std::atomic<bool> told;
             topic != Topic::message && topic != Topic::finding &&
             reply.error().is<reasons::DeviceFailed>() && !is_quiet() && !told.exchange(true)) {
    constexpr std::string_view text =
        "softhca: the fabric has ended, so verbs fail with EIO\n"
        "  its daemon was stopped by 'softhca down' or by a signal; run the program again\n";
    write_to_standard_error(std::as_bytes(std::span(text)));
  }
  errno = saved;
}

void tell(Session& session, ProcessId reader, engine::Tone tone, std::string_view text) {
  const control::MessageHeader header{reader, raw(tone)};
  ask(session, Topic::message, bytes_in(header),
      std::as_bytes(std::span(text.substr(0, max_message_bytes))));
}

Result<> of_command(Session& session, const OpenFile& file, ByteView written, Result<> result) {
  if (result) return result;
  const int error = result.error().error_number();
  const auto code = load_prefix<rdma_ucm_cmd_hdr>(written).cmd;
  const bool cm = file.kind == FileKind::rdma_cm;
  // These are asked again.
  if (cm && ((code == RDMA_USER_CM_CMD_GET_EVENT && error == EAGAIN) ||
             (code == RDMA_USER_CM_CMD_DESTROY_ID && error == EBUSY))) {
    return result;
  }
  ++failed_commands;
  ask(session, cm ? Topic::failed_cm_call : Topic::failed_verb,
      bytes_in(control::FailedCommand{result.error(), file.adapter}),
      written.first(std::min(written.size(), uverbs::max_command_size)));
  return result;
}

void of_cm_event(Session& session, ByteView response) {
  // ADDR_ERROR, ROUTE_ERROR, CONNECT_ERROR, UNREACHABLE, REJECTED and MULTICAST_ERROR.
  constexpr std::array failures{1U, 3U, 6U, 7U, 8U, 13U};
  if (recording::is_on) recording::took_cm_event(response);
  const auto event = load_prefix<rdma_ucm_event_resp>(response);
  if (std::ranges::count(failures, event.event) != 0)
    ask(session, Topic::cm_event, bytes_in(event));
}

unsigned commands_failed() { return failed_commands; }
void count_failed_command() { ++failed_commands; }

void begin_wait(const OpenFile& file) {
  using Kind = control::Wait::Kind;
  if (own_wait == nullptr) own_wait = take_wait_slot();
  if (own_wait == nullptr) return;
  own_wait->adapter = file.adapter;
  own_wait->channel = file.channel;
  own_wait->kind = file.kind == FileKind::completion_channel ? Kind::completion_event
                   : file.kind == FileKind::rdma_cm          ? Kind::cm_event
                                                             : Kind::asynchronous_event;
}

void end_wait() {
  if (own_wait != nullptr) own_wait->kind = control::Wait::Kind::none;
}

}  // namespace softhca::preload::explanations
