#include "daemon/processes.hpp"

#include "abi/control/device_nodes.hpp"
#include "abi/control/replies.hpp"
#include "abi/ucma/file.hpp"
#include "abi/umad/devices.hpp"
#include "base/host_names.hpp"
#include "base/packing.hpp"
#include "base/text.hpp"
#include "daemon/threads.hpp"

namespace softhca::daemon {
namespace {

using control::Message;
using control::Request;

constexpr Duration clean_up_retry = std::chrono::milliseconds(1);
constexpr Duration hung_up_look = std::chrono::milliseconds(20);

Result<> find_process(engine::Core& core, ProcessId id, Message& reply) {
  const memory::SpaceHandles* handles = core.handles_of(id);
  if (handles == nullptr) return refuse(reasons::NoSuchObject{ObjectKind::process, raw(id)});
  reply.body = to_bytes(control::Attachment{handles->pid, handles->canary});
  return control::add_copies(reply, {handles->shared_file.get(), handles->memory_file.get()});
}

Result<> share_file(engine::Core& core, ProcessId owner, const Message& request, Message& reply) {
  if (request.descriptors.size() != 1) return refuse(reasons::SystemError{EBADF});
  const bool writable = load_prefix<control::FileTerms>(request.body).writable != 0;
  SOFTHCA_LET(id, core.files().open(owner, request.descriptors[0], writable));
  reply.body = to_bytes(id);
  return {};
}

Result<> find_file(engine::Core& core, memory::FileId id, Message& reply) {
  SOFTHCA_LET(handle, core.files().find(id));
  reply.body = to_bytes(control::FileTerms{handle.size, handle.writable});
  reply.descriptors.push_back(std::move(handle.file));
  return {};
}

}  // namespace

const adapter::Adapter& first_adapter_in(engine::Core& core, const DeviceSet& view) {
  return core.adapters()[view.first() % core.adapters().size()];
}

Result<> Processes::serve(const Caller& caller, Message& request, Message& reply) {
  const auto named = load_prefix<ProcessId>(request.body);
  switch (request.header.request) {
    case Request::attach: return attach(caller, request, reply);
    case Request::find_process: return find_process(core_, named, reply);
    case Request::find_file:
      return find_file(core_, load_prefix<memory::FileId>(request.body), reply);
    case Request::is_stopped: {
      const std::optional<int> pid = pid_of(named);
      reply.body = to_bytes(pid ? is_stopped(*pid) : !core_.fabric().processes().running(named));
      return {};
    }
    case Request::empty_slots:
      if (!core_.engine().site().place_waiting(named)) reply.header.error = EBUSY;
      return {};
    case Request::signal_channel: return signal_channel(request.body, reply);
    default: break;
  }
  Process* process = at(caller.connection);
  if (process == nullptr) return refuse(reasons::NoSuchObject{ObjectKind::process, 0});
  return serve_files(*process, request, reply);
}

Result<> Processes::serve_files(Process& process, Message& request, Message& reply) {
  switch (request.header.request) {
    case Request::open_file: {
      SOFTHCA_LET(opened, open_node(process, control::text_in(request.body), reply));
      reply.header.other_file = process.add(std::move(opened));
      return {};
    }
    case Request::share_file: return share_file(core_, process.process(), request, reply);
    case Request::unshare_file:
      core_.files().close(process.process(), load_prefix<memory::FileId>(request.body));
      return {};
    case Request::close_file:
      return process.close(request.header.file) ? Result<>{} : refuse(reasons::Busy{});
    default: break;
  }
  control::DeviceFile* file = process.find(request.header.file);
  if (file == nullptr) return refuse(reasons::SystemError{EBADF});
  if (request.header.request == Request::add_alarm) return file->add_alarm(request);
  return request.header.request == Request::write_file ? file->write(request, reply)
                                                       : file->read(reply);
}

Result<std::unique_ptr<control::DeviceFile>> Processes::open_node(Process& process,
                                                                  std::string_view name,
                                                                  Message& reply) {
  if (name == control::rdma_cm_node) return ucma::File::open(agents_.rdma_cm(), process, reply);
  if (control::mad_node_of(name)) return umad::open(agents_.subnet(), name, reply);
  const auto index = control::uverbs_index_of(name);
  if (!index || *index >= core_.adapters().size() || !core_.adapters()[*index].present()) {
    return refuse(reasons::SystemError{ENOENT});
  }
  return uverbs::Device::open(uverbs_, process, core_.adapters()[*index], reply);
}

Result<> Processes::attach(const Caller& caller, Message& request, Message& reply) {
  const auto attachment = load_prefix<control::Attachment>(request.body);
  const bool resumes = attachment.resumes != ProcessId::none;
  if (request.descriptors.size() != (resumes ? 0 : 2) || attached_.contains(caller.connection)) {
    return refuse(reasons::InvalidValue{Quantity::command, raw(Request::attach)});
  }
  if (resumes) return resume(caller, attachment.resumes);
  SOFTHCA_LET(id, core_.admit({std::move(request.descriptors[0]), std::move(request.descriptors[1]),
                               attachment.pid, attachment.canary}));
  const adapter::Adapter& own = first_adapter_in(core_, attachment.devices);
  DeviceSet devices = attachment.devices;
  for (const adapter::Adapter& other : core_.adapters()) {
    if (other.state().host != own.state().host) devices.remove(other.state().index);
  }
  auto process = std::make_unique<Process>(id, caller.pid, std::string(field_text(attachment.name)),
                                           last_file_);
  process->confine_to(devices, host_of_device(own.name()));
  debugger_.attached(id, caller.pid, process->name(), process->host());
  attached_.emplace(caller.connection, std::move(process));
  reply.body = to_bytes(id);
  return {};
}

Result<> Processes::resume(const Caller& caller, ProcessId id) {
  const auto former = std::ranges::find_if(hung_up_, [&](ConnectionId connection) {
    return at(connection)->process() == id && at(connection)->pid() == caller.pid;
  });
  if (former == hung_up_.end()) return refuse(reasons::NoSuchObject{ObjectKind::process, raw(id)});
  auto entry = attached_.extract(hung_up_.extract(former).value());
  entry.key() = caller.connection;
  attached_.insert(std::move(entry));
  return {};
}

Result<> Processes::signal_channel(ByteView ids, Message& reply) {
  const auto channel = load_prefix<adapter::ChannelId>(ids);
  signalled_.push_back(channel);
  const uverbs::ChannelWriters& writers = uverbs_.channel_writers;
  for (const auto kept : load_all<adapter::ChannelId>(bytes_after<adapter::ChannelId>(ids))) {
    if (!writers.contains(kept)) append_bytes(reply.body, bytes_in(kept));
  }
  const auto writer = writers.find(channel);
  return writer == writers.end() ? Result<>{} : control::add_copies(reply, {writer->second});
}

void Processes::disconnected(ConnectionId connection) {
  auto entry = attached_.extract(connection);
  if (!entry) return;
  debugger_.ended(entry.mapped()->process());
  core_.fabric().processes().mark_dead(entry.mapped()->process());
  recovery_.note_death();
  dead_.push_back(std::move(entry.mapped()));
  clean_up();
}

void Processes::hung_up(ConnectionId connection) {
  if (attached_.contains(connection)) hung_up_.insert(connection);
  notice_endings();
}

void Processes::notice_endings() {
  std::erase_if(hung_up_, [&](ConnectionId connection) {
    if (!core_.engine().site().spaces.find(at(connection)->process())->process_gone()) return false;
    disconnected(connection);
    return true;
  });
}

void Processes::clean_up() {
  std::erase_if(dead_, [&](const std::unique_ptr<Process>& process) {
    if (!process->close_all()) return false;
    core_.dismiss(process->process());
    active_ = true;
    return true;
  });
}

Instant Processes::step(Instant now) {
  notice_endings();
  clean_up();
  Instant deadline = hung_up_.empty() ? never : now + hung_up_look;
  if (!dead_.empty()) deadline = now + clean_up_retry;
  for (const adapter::ChannelId channel : std::exchange(signalled_, {})) core_.signal(channel);
  for (uverbs::Device* device : uverbs_.devices) {
    deadline = std::min(deadline, device->look(now));
    if (device->take_activity()) active_ = true;
  }
  return std::min(deadline, recovery_.step(now));
}

void Processes::adapter_removed(std::uint32_t index) {
  for (const auto& [connection, process] : attached_) process->adapter_removed(index);
}

Process* Processes::at(ConnectionId connection) const {
  const auto found = attached_.find(connection);
  return found != attached_.end() ? found->second.get() : nullptr;
}

std::vector<const Process*> Processes::all() const {
  std::vector<const Process*> processes;
  for (const auto& [connection, process] : attached_) processes.push_back(process.get());
  return processes;
}

std::optional<int> Processes::pid_of(ProcessId id) const {
  for (const auto& [connection, process] : attached_) {
    if (process->process() == id) return process->pid();
  }
  return std::nullopt;
}

std::set<pid_t> Processes::pids_on(std::size_t host) const {
  std::set<pid_t> pids;
  for (const auto& [connection, process] : attached_) {
    if (process->pid() > 0 && first_adapter_in(core_, process->devices()).state().host == host) {
      pids.insert(process->pid());
    }
  }
  return pids;
}

}  // namespace softhca::daemon
