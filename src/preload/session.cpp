#include "preload/session.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>

#include "abi/control/device_file.hpp"
#include "abi/control/readiness.hpp"
#include "abi/control/socket.hpp"
#include "adapter/regions.hpp"
#include "engine/wire.hpp"
#include "fabric/udp_socket.hpp"
#include "preload/attaching.hpp"
#include "preload/daemon_death.hpp"
#include "preload/descriptors.hpp"
#include "preload/environment.hpp"
#include "preload/explanations.hpp"
#include "preload/mapping_changes.hpp"
#include "preload/strict/strict.hpp"
#include "queues/slots.hpp"

namespace softhca::preload {
namespace {

using namespace std::chrono_literals;
using control::Message;
using descriptors::hide;
using descriptors::is_internal;

/// How long a post waits for a lock before it leaves its work to the daemon.
constexpr Duration lock_patience = 2ms;
constexpr engine::Tuning usual_tuning{
    .flight_time = 50us, .holds_posts = true, .pacing = engine::Tuning::Pacing::by_waiting};
constexpr std::size_t max_channel_writers = 64;

constinit ProcessMutex command_mutex;

Result<Message> checked(Result<Message> reply) {
  if (!reply || reply->header.error == 0) return reply;
  // Only a model's own methods are told why.
  if (reply->body.size() == sizeof(Reason)) return refuse(load<Reason>(reply->body.data()));
  return refuse(reasons::SystemError{reply->header.error});
}

Message request_to_attach(const control::Attachment& attachment) {
  Message request{.header = {.request = control::Request::attach}, .body = to_bytes(attachment)};
  if (UniqueFd pidfd = open_own_pidfd()) {
    request.header.has_pidfd = 1;
    request.descriptors.push_back(std::move(pidfd));
  }
  return request;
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

ProcessMutex& Session::mutex() { return command_mutex; }

bool Session::owned_by_this_process() { return forks::own_pid() == ::syscall(SYS_getpid); }

Result<Session*> Session::join() {
  if (Session* session = current()) {
    SOFTHCA_TRY(session->resume());
    session->spaces_->drop_closed_files();
    return session;
  }
  forks::notice_at_once();
  auto session = std::make_unique<Session>();
  SOFTHCA_TRY(session->attach().or_else(explain_failure_to_attach));
  explanations::introduce(*session);
  // Never destroyed: other threads may go on while the process exits.
  current_.store(session.release());
  return current();
}

Result<> Session::connect_for_commands() {
  SOFTHCA_LET(socket, control::connect_to(fabric_directory()));
  commands_ = hide(std::move(socket));
  SOFTHCA_TRY(check_version());
  SOFTHCA_LET(mailbox, control::MailboxClient::open(commands_.get(), hide));
  mailbox_ = std::move(mailbox);
  return {};
}

Result<> Session::attach() {
  SOFTHCA_LET(socket, control::connect_to(fabric_directory()));
  look_ups_ = hide(std::move(socket));
  SOFTHCA_TRY(connect_for_commands());
  SOFTHCA_LET(shared_file, make_shared_file("softhca-memory", memory::shared_file_size));
  SOFTHCA_LET(memory_file, open_own_memory());
  UniqueFd maps = open_own_maps();
  if (!maps) return refuse_with_errno();
  memory::SpaceHandles own{hide(std::move(shared_file)), hide(std::move(memory_file)),
                           static_cast<int>(::syscall(SYS_getpid)), place_canary()};

  control::Attachment attachment{own.pid, own.canary};
  attachment.devices = DeviceSet::from_text(device_view());
  const UniqueFd name = open_file("/proc/self/comm", O_RDONLY);
  if (const long size =
          ::syscall(SYS_read, name.get(), attachment.name.data(), attachment.name.size());
      size > 0) {
    attachment.name[size - 1] = '\0';
  }
  Message request = request_to_attach(attachment);
  for (const int fd : {own.shared_file.get(), own.memory_file.get()}) {
    if (!request.descriptors.emplace_back(duplicate(fd))) return refuse_with_errno();
  }
  SOFTHCA_LET(attached, call(request));
  const auto self = load_prefix<ProcessId>(attached.body);
  SOFTHCA_LET(reply, look_up(control::Request::find_fabric, {}));
  if (reply.descriptors.size() < 2) return refuse(reasons::DeviceFailed{});
  SOFTHCA_LET(fabric, adapter::SharedFabric::open(hide(std::move(reply.descriptors[0]))));
  fabric_ = std::move(fabric);
  wake_ = hide(std::move(reply.descriptors[1]));

  fabric_.protect_owners_parts();
  spaces_.emplace(fabric_.state().commons, Locker{&fabric_.processes(), self, lock_patience},
                  static_cast<Directory&>(*this));
  SOFTHCA_TRY(spaces_->add(self, std::move(own)));
  own_ = spaces_->find(self);
  map_.emplace(hide(std::move(maps)));
  queue_pages_.emplace(own_->handles(), *map_);
  registered_pages_.emplace(*spaces_, *map_);
  const Checks checks = fabric_.state().strict.checks;
  strict::is_on = checks.strict();
  engine::Tuning tuning = usual_tuning;
  if (checks.has(Check::rnr)) tuning.flight_time = {};
  engine_.emplace(adapter::Site{fabric_, *spaces_, spaces_->locker()},
                  static_cast<Surroundings&>(*this), tuning);
  if (reply.descriptors.size() > 2) {
    // Like the session, they last as long as the process.
    auto* network = new fabric::UdpSocket(hide(std::move(reply.descriptors[2])));
    network_socket_ = &network->owned_descriptor();
    new engine::Wire(*engine_, *network);
  }
  // Any other thread may end long before the process does.
  if (::syscall(SYS_gettid) == attachment.pid) fabric_.processes().tie_to_this_thread(self);
  return {};
}

/// Before each command. The daemon keeps a process that has lost its connection and lives on.
Result<> Session::resume() {
  if (is_internal(commands_.get()) && is_internal(mailbox_.bell().get())) return {};
  for (UniqueFd* fd : {&commands_, &mailbox_.bell()}) {
    if (!is_internal(fd->get())) fd->release();
    *fd = {};
  }
  restore_descriptors();
  SOFTHCA_TRY(connect_for_commands());
  SOFTHCA_TRY(call(request_to_attach({.resumes = spaces_->locker().self})));
  return {};
}

/// Each gets its old number, so that whoever holds it need not know.
void Session::restore_descriptors() {
  const auto lost = [](int fd) { return fd >= 0 && !is_internal(fd); };
  const auto restore = [&](control::Request what, Bytes body, std::initializer_list<int> numbers) {
    if (std::ranges::none_of(numbers, lost)) return;
    const auto reply =
        control::call(look_ups_.get(), {.header = {.request = what}, .body = std::move(body)});
    for (std::size_t at = 0; reply && at < std::min(reply->descriptors.size(), numbers.size());
         ++at) {
      const int number = std::data(numbers)[at];
      if (lost(number)) descriptors::restore(number, reply->descriptors[at]);
    }
  };
  const int saved = errno;
  const std::scoped_lock lock(writers_mutex_, look_up_mutex_);
  std::erase_if(channel_writers_, [&](auto& writer) {
    return lost(writer.second.get()) && const_cast<UniqueFd&>(writer.second).release() >= 0;
  });
  if (!lost(look_ups_.get()) ||
      descriptors::restore(look_ups_.get(),
                           control::connect_to(fabric_directory()).value_or(UniqueFd()))) {
    restore(
        control::Request::find_fabric, {},
        {fabric_.file(), wake_.get(), network_socket_ != nullptr ? network_socket_->get() : -1});
    spaces_->for_each([&](ProcessId process, const memory::Space& space) {
      restore(control::Request::find_process, to_bytes(process),
              {space.handles().shared_file.get(), space.handles().memory_file.get()});
    });
  }
  if (const int maps = map_->descriptor().get(); lost(maps)) {
    descriptors::restore(maps, open_own_maps());
  }
  errno = saved;
}

Result<> Session::vacate(int number) {
  {
    const std::lock_guard commands(mutex());
    const std::scoped_lock lock(writers_mutex_, look_up_mutex_);
    UniqueFd copy = hide(duplicate(number));
    if (!copy) return refuse_with_errno();
    const auto renumber = [&](const UniqueFd& fd) {
      // An assignment would close the old one.
      if (fd.get() == number) std::construct_at(const_cast<UniqueFd*>(&fd), copy.release());
    };
    for (const UniqueFd* fd : {&commands_, &mailbox_.bell(), &look_ups_, &wake_,
                               &fabric_.owned_file(), &map_->descriptor(), network_socket_}) {
      if (fd != nullptr) renumber(*fd);
    }
    mailbox_.renumber_socket(commands_.get());
    for (const auto& [channel, writer] : channel_writers_) renumber(writer);
    spaces_->for_each([&](ProcessId /*process*/, const memory::Space& space) {
      renumber(space.handles().shared_file);
      renumber(space.handles().memory_file);
    });
    // Another thread has only just got it. Linux gives the same for such a race.
    if (copy) return refuse(reasons::SystemError{EBUSY});
  }
  // Whoever has read the old number is posting, or holds the lock of the keys' pages.
  spaces_->commons().leases[ProcessTable::slot_of(spaces_->locker().self)].await_other_threads();
  registered_pages_->has_pages_in(memory::all_addresses);
  return {};
}

void Session::follow_pages(Holding& holding, const std::vector<memory::Area>& areas) {
  const bool writable = adapter::Region::writes(holding.region->access);
  std::vector<memory::FileId> files;
  for (const memory::Area& area : areas) {
    files.push_back(may_use_pointers() ? file_shares_.take(area, writable) : memory::FileId::none);
  }
  // Strict mode has to survive the use of memory that libc has unmapped, which it reports.
  const bool by_pointer =
      may_use_pointers() && !strict::is_on && !mapping_changes::uses_protection_keys();
  registered_pages_->add(*holding.region, areas, files, writable, by_pointer);
  std::ranges::remove_copy(files, std::back_inserter(holding.files), memory::FileId::none);
}

void Session::release(const Holding& holding) {
  for (const auto& held : holding.queues) queue_pages_->release(held, holding.keeps_contents);
  if (holding.region != nullptr) registered_pages_->remove(*holding.region);
  for (const memory::FileId file : holding.files) file_shares_.release(file);
  if (holding.object != nullptr) inheritance::remove(holding.object);
}

Result<Message> Session::call(const Message& request) {
  if (engine_) engine_->release_posts();
  poller_gate.close();
  auto reply = mailbox_.call(request);
  poller_gate.open();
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
  if (engine_ && !is_internal(look_ups_.get())) restore_descriptors();
  const std::lock_guard lock(look_up_mutex_);
  // The number may be the program's by now.
  if (!is_internal(look_ups_.get())) return refuse(reasons::DeviceFailed{});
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

bool Session::empty_slots(ProcessId process) {
  if (process == spaces_->locker().self) return queues::empty_slots(*engine_, process);
  return queues::await_empty_slots(*engine_, process) ||
         look_up(control::Request::empty_slots, to_bytes(process));
}

bool Session::is_stopped(ProcessId process) {
  const auto stopped = look_up(control::Request::is_stopped, to_bytes(process));
  // Without a daemon the adapter has failed, and nobody would ever hear of the process's death.
  return !stopped || load_prefix<bool>(stopped->body);
}

void Session::report(const reasons::StaleKey& use) {
  if (fabric_.state().strict.checks.has(Check::lost_memory)) return;
  engine_->report_sparingly({.kind = engine::Incident::Kind::stale_key, .reason = use});
}

Result<memory::FileHandle> Session::find_file(memory::FileId file) {
  SOFTHCA_LET(reply, look_up(control::Request::find_file, to_bytes(file)));
  if (reply.descriptors.size() != 1) return refuse(reasons::DeviceFailed{});
  const auto terms = load_prefix<control::FileTerms>(reply.body);
  return memory::FileHandle{std::move(reply.descriptors[0]), terms.size, terms.writable != 0};
}

Result<memory::SpaceHandles> Session::find_process(ProcessId process) {
  SOFTHCA_LET(reply, look_up(control::Request::find_process, to_bytes(process)));
  if (reply.descriptors.size() != 2) return refuse(reasons::DeviceFailed{});
  const auto attachment = load_prefix<control::Attachment>(reply.body);
  return memory::SpaceHandles{std::move(reply.descriptors[0]), std::move(reply.descriptors[1]),
                              attachment.pid, attachment.canary};
}

/// The program may need nearly every number itself. Without the descriptor, a small copy takes a
/// slightly dearer system call.
UniqueFd Session::keep(UniqueFd descriptor) {
  constexpr rlim_t share_of_limit = 32;
  rlimit allowed{};
  ::getrlimit(RLIMIT_NOFILE, &allowed);
  rlim_t kept = 0;
  spaces_->for_each([&](ProcessId /*process*/, const memory::Space& space) {
    kept += !space.is_own() && space.handles().memory_file;
  });
  return kept <= allowed.rlim_cur / share_of_limit ? hide(std::move(descriptor)) : UniqueFd();
}

void Session::wake_owner() {
  if (face_daemons_death()) return;
  const std::uint64_t one = 1;
  if (!is_internal(wake_.get())) restore_descriptors();
  if (is_internal(wake_.get())) ::syscall(SYS_write, wake_.get(), &one, sizeof one);
}

void Session::signal(adapter::ChannelId channel) {
  const std::lock_guard lock(writers_mutex_);
  if (const auto known = channel_writers_.find(channel); known != channel_writers_.end()) {
    if (control::Readiness::add_token(known->second.get())) return;
    restore_descriptors();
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
  channels_.try_emplace(channel, channel).first->second.add(cq);
}

void Session::forget_channel(adapter::ChannelId channel) {
  const std::scoped_lock lock(channels_mutex_, writers_mutex_);
  channels_.erase(channel);
  channel_writers_.erase(channel);
}

std::optional<std::uint64_t> Session::take_cq_event(std::uint32_t adapter_index,
                                                    adapter::ChannelId channel) {
  const std::lock_guard lock(channels_mutex_);
  const adapter::CqRecord* cq =
      channels_.try_emplace(channel, channel).first->second.take(adapter(adapter_index));
  return cq != nullptr ? std::optional(cq->user_handle) : std::nullopt;
}

long Session::sample_cq_backlog(std::uint32_t adapter_index, adapter::ChannelId channel) {
  const std::lock_guard lock(channels_mutex_);
  return static_cast<long>(
      channels_.try_emplace(channel, channel).first->second.sample_backlog(adapter(adapter_index)));
}

void Session::after_fork_in_child() {
  command_mutex.reset();
  if (Session* session = current_.exchange(nullptr)) {
    const int file = session->own().shared_file.get();
    session->queue_pages().fill_gaps_in_child(is_internal(file) ? file : -1);
  }
}

}  // namespace softhca::preload
