#include "preload/explanations.hpp"

#include <csignal>

#include "preload/descriptors.hpp"
#include "preload/environment.hpp"
#include "preload/session.hpp"

namespace softhca::preload::explanations {
namespace {

constexpr std::size_t max_message_bytes = 8192;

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

control::Message request_for(Session& session, Topic topic, ByteView fields, ByteView rest) {
  control::Message request{
      .header = {.request = control::Request::explain},
      .body = to_bytes(control::ExplainHeader{session.engine().site().locker.self, topic})};
  request.body.insert(request.body.end(), fields.begin(), fields.end());
  request.body.insert(request.body.end(), rest.begin(), rest.end());
  return request;
}

}  // namespace

void introduce(Session& session) {
  const control::Introduction introduction{.quiet = is_quiet()};
  control::Message request = request_for(session, Topic::introduction, bytes_in(introduction), {});
  if (UniqueFd copy = duplicate(STDERR_FILENO)) request.descriptors.push_back(std::move(copy));
  static_cast<void>(session.look_up(request));
}

void ask(Session& session, Topic topic, ByteView fields, ByteView rest) {
  const int saved = errno;
  if (const auto reply = session.look_up(request_for(session, topic, fields, rest))) {
    write_to_standard_error(reply->body);
  }
  errno = saved;
}

void tell(Session& session, ProcessId reader, engine::Tone tone, std::string_view text) {
  const control::MessageHeader header{reader, raw(tone)};
  ask(session, Topic::message, bytes_in(header),
      std::as_bytes(std::span(text.substr(0, max_message_bytes))));
}

}  // namespace softhca::preload::explanations
