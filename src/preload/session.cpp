#include "preload/session.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>

#include "abi/control/device_file.hpp"
#include "abi/control/readiness.hpp"
#include "abi/control/socket.hpp"
#include "engine/wire.hpp"
#include "fabric/udp_socket.hpp"
#include "preload/attaching.hpp"
#include "preload/daemon_death.hpp"
#include "preload/descriptors.hpp"
#include "preload/doorbell_pages.hpp"
#include "preload/environment.hpp"
#include "preload/explanations.hpp"
#include "preload/heap.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload {
namespace {

using namespace std::chrono_literals;
using control::Message;
using descriptors::hide;

/// How long a post waits for a lock before it leaves its work to the daemon.
constexpr Duration lock_patience = 2ms;
constexpr engine::Tuning usual_tuning{.flight_time = 50us};
constexpr std::size_t max_channel_writers = 64;

constinit std::mutex command_mutex;
constinit std::atomic<long> owner_pid{0};

Result<Message> checked(Result<Message> reply) {
  if (reply && reply->header.error != 0) return refuse(reasons::SystemError{reply->header.error});
  return reply;
}

/// Somewhere that no allocator or sanitizer uses, so that no other address space has a page there.
std::uint64_t place_canary() {
  constexpr std::uint64_t lowest = 0x58ULL << 40;
  constexpr std::uint64_t choices = 0x07ULL << 40;
  std::uint64_t random = 0;
  if (::syscall(SYS_getrandom, &random, sizeof random, GRND_NONBLOCK) != sizeof random) return 0;
  const std::uint64_t address = page_floor(lowest + random % choices);
  const long mapped = ::syscall(SYS_mmap, address, page_size(), PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);
  if (mapped == -1) return 0;
  ::syscall(SYS_madvise, mapped, page_size(), MADV_DONTFORK);
  return static_cast<std::uint64_t>(mapped) == address ? address : 0;
}

}  // namespace

std::mutex& Session::mutex() { return command_mutex; }

bool Session::owned_by_this_process() { return owner_pid.load() == ::syscall(SYS_getpid); }

Result<Session*> Session::join() {
  if (Session* session = current()) return session;
  if (owner_pid.exchange(::syscall(SYS_getpid)) == 0) {
    ::pthread_atfork(prepare_fork, after_fork_in_parent, after_fork_in_child);
  }
  auto session = std::make_unique<Session>();
  SOFTHCA_TRY(session->attach().or_else(explain_failure_to_attach));
  explanations::introduce(*session);
  // Never destroyed: other threads may go on while the process exits.
  current_.store(session.release());
  return current();
}

Result<> Session::attach() {
  for (UniqueFd* socket : {&commands_, &look_ups_}) {
    auto connected = control::connect_to(fabric_directory());
    if (!connected) return refuse(connected.error());
    *socket = hide(std::move(*connected));
  }
  SOFTHCA_TRY(check_version());
  SOFTHCA_LET(mailbox, control::MailboxClient::open(commands_.get(), hide));
  mailbox_ = std::move(mailbox);
  SOFTHCA_LET(shared_file, make_shared_file("softhca-memory", memory::shared_file_size));
  SOFTHCA_LET(memory_file, open_own_memory());
  UniqueFd maps = open_file("/proc/self/maps", O_RDONLY);
  if (!maps) return refuse_with_errno();
  memory::SpaceHandles own{hide(std::move(shared_file)), hide(std::move(memory_file)),
                           static_cast<int>(owner_pid.load()), place_canary()};

  control::Attachment attachment{own.pid, own.canary};
  attachment.devices = DeviceSet::from_text(device_view());
  const UniqueFd name = open_file("/proc/self/comm", O_RDONLY);
  if (const long size =
          ::syscall(SYS_read, name.get(), attachment.name.data(), attachment.name.size());
      size > 0) {
    attachment.name[size - 1] = '\0';
  }
  Message request{.header = {.request = control::Request::attach}, .body = to_bytes(attachment)};
  if (UniqueFd pidfd = open_own_pidfd()) {
    request.header.has_pidfd = 1;
    request.descriptors.push_back(std::move(pidfd));
  }
  for (const int fd : {own.shared_file.get(), own.memory_file.get()}) {
    if (!request.descriptors.emplace_back(duplicate(fd))) return refuse_with_errno();
  }
  SOFTHCA_LET(reply, call(request));
  if (reply.descriptors.size() < 2) return refuse(reasons::DeviceFailed{});
  const auto self = load_prefix<ProcessId>(reply.body);
  SOFTHCA_LET(fabric, adapter::SharedFabric::open(hide(std::move(reply.descriptors[0]))));
  fabric_ = std::move(fabric);
  wake_ = hide(std::move(reply.descriptors[1]));

  ledger_.emplace(own.shared_file.get(), own.memory_file.get(), hide(std::move(maps)),
                  may_remap_payload());
  SOFTHCA_LET(space, memory::Space::open(memory::Space::Kind::own, std::move(own)));
  spaces_.emplace(fabric_.processes(), [this](ProcessId process) { return fetch_space(process); });
  spaces_->add(self, std::move(space));
  const Checks checks = fabric_.state().strict.checks;
  strict::is_on = checks.strict();
  engine::Tuning tuning = usual_tuning;
  if (checks.has(Check::rnr)) tuning.flight_time = {};
  engine_.emplace(adapter::Site{fabric_, *spaces_, {&fabric_.processes(), self, lock_patience}},
                  static_cast<Surroundings&>(*this), tuning);
  if (reply.descriptors.size() > 2) {
    // Like the session, they last as long as the process.
    new engine::Wire(*engine_, *new fabric::UdpSocket(hide(std::move(reply.descriptors[2]))));
  }
  // Any other thread may end long before the process does.
  if (::syscall(SYS_gettid) == owner_pid.load()) fabric_.processes().tie_to_this_thread(self);
  return {};
}

Result<Message> Session::call(const Message& request) {
  auto reply = mailbox_.call(request);
  if (!reply) face_daemons_death();
  return checked(std::move(reply));
}

Result<Message> Session::call(const Message& request, std::uint32_t adapter,
                              const uverbs::Command& command) {
  QueryCache::Entry* known = queries_.find(fabric_, adapter, command);
  if (known != nullptr && !known->reply.empty() && !mailbox_.daemon_has_gone())
    return Message{.body = known->reply};
  auto reply = call(request);
  if (known != nullptr && reply) known->reply = reply->body;
  return reply;
}

Result<Message> Session::look_up(const Message& request) {
  const std::lock_guard lock(look_up_mutex_);
  return checked(control::call(look_ups_.get(), request));
}

Result<Message> Session::look_up(control::Request what, Bytes body) {
  return look_up({.header = {.request = what}, .body = std::move(body)});
}

void Session::report(const engine::Incident& incident) {
  explanations::ask(*this, explanations::Topic::incident, bytes_in(incident));
}

void Session::tell(ProcessId reader, engine::Tone tone, std::string_view text) {
  explanations::tell(*this, reader, tone, text);
}

Result<memory::SpaceHandles> Session::fetch_space(ProcessId process) {
  SOFTHCA_LET(reply, look_up(control::Request::find_process, to_bytes(process)));
  if (reply.descriptors.size() != 2) return refuse(reasons::DeviceFailed{});
  const auto attachment = load_prefix<control::Attachment>(reply.body);
  return memory::SpaceHandles{hide(std::move(reply.descriptors[0])),
                              hide(std::move(reply.descriptors[1])), attachment.pid,
                              attachment.canary};
}

void Session::wake_owner() {
  if (face_daemons_death()) return;
  const std::uint64_t one = 1;
  ::syscall(SYS_write, wake_.get(), &one, sizeof one);
}

void Session::signal(adapter::ChannelId channel) {
  const std::lock_guard lock(writers_mutex_);
  if (const auto known = channel_writers_.find(channel); known != channel_writers_.end()) {
    control::Readiness::add_token(known->second.get());
    return;
  }
  std::vector ids{channel};
  for (const auto& [id, writer] : channel_writers_) ids.push_back(id);
  const ByteView body = std::as_bytes(std::span(ids));
  auto reply = look_up(control::Request::signal_channel, {body.begin(), body.end()});
  if (!reply) return;
  for (std::size_t at = 0; at < reply->body.size(); at += sizeof channel) {
    channel_writers_.erase(load_prefix<adapter::ChannelId>(ByteView(reply->body).subspan(at)));
  }
  if (reply->descriptors.empty()) return;
  if (channel_writers_.size() == max_channel_writers)
    channel_writers_.erase(channel_writers_.begin());
  channel_writers_.emplace(channel, hide(std::move(reply->descriptors[0])));
}

void Session::add_to_channel(adapter::ChannelId channel, adapter::Cqn cq) {
  const std::lock_guard lock(channels_mutex_);
  std::vector<adapter::Cqn>& cqs = channel_cqs_[channel];
  if (std::ranges::find(cqs, cq) == cqs.end()) cqs.push_back(cq);
}

void Session::forget_channel(adapter::ChannelId channel) {
  const std::scoped_lock lock(channels_mutex_, writers_mutex_);
  channel_cqs_.erase(channel);
  channel_writers_.erase(channel);
}

std::optional<std::uint64_t> Session::take_cq_event(std::uint32_t adapter_index,
                                                    adapter::ChannelId channel) {
  const std::lock_guard lock(channels_mutex_);
  const adapter::CqRecord* cq =
      adapter::take_cq_event(adapter(adapter_index), channel, channel_cqs_[channel]);
  return cq != nullptr ? std::optional(cq->user_handle) : std::nullopt;
}

void Session::prepare_fork() {
  command_mutex.lock();
  if (Session* session = current()) session->ledger().remapper().prepare_fork();
  descriptors::mutex().lock();
  heap_mutex().lock();
}

void Session::after_fork_in_parent() {
  heap_mutex().unlock();
  descriptors::mutex().unlock();
  if (Session* session = current()) session->ledger().remapper().after_fork_in_parent();
  command_mutex.unlock();
}

/// The parent's session is abandoned, since its other threads may have been in the middle of it.
void Session::after_fork_in_child() {
  heap_mutex().unlock();
  if (Session* session = current_.exchange(nullptr))
    session->ledger().remapper().after_fork_in_child();
  owner_pid.store(::syscall(SYS_getpid));
  doorbell_pages::after_fork_in_child();
  descriptors::after_fork_in_child();
  descriptors::mutex().unlock();
  command_mutex.unlock();
}

}  // namespace softhca::preload
