#include "abi/uverbs/device.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "abi/control/device_nodes.hpp"
#include "abi/uverbs/handlers.hpp"
#include "abi/uverbs/methods.hpp"

namespace softhca::uverbs {
namespace {

void append_exactly(Bytes& to, const Bytes& part, std::size_t size) {
  const std::size_t end = to.size() + size;
  to.insert(to.end(), part.begin(), part.end());
  to.resize(end);
}

/// The process's own shared file, where its queues lie. A position beyond the end tells this
/// opening from others, and fails a write that no hook sees.
Result<UniqueFd> reopen_shared_file(Subsystem& subsystem, ProcessId process) {
  const memory::SpaceHandles* handles = subsystem.core.handles_of(process);
  if (handles == nullptr) return refuse(reasons::NoSuchObject{ObjectKind::process, raw(process)});
  const std::string path = "/proc/self/fd/" + std::to_string(handles->shared_file.get());
  UniqueFd file = open_file(path.c_str(), O_RDWR);
  const auto position = static_cast<off_t>(memory::shared_file_size + ++subsystem.openings);
  if (!file || ::lseek(file.get(), position, SEEK_SET) != position) return refuse_with_errno();
  return file;
}

adapter::FileIdentity identity_of(const UniqueFd& file) {
  struct stat status {};
  ::syscall(SYS_fstat, file.get(), &status);
  return {status.st_dev, status.st_ino};
}

}  // namespace

Result<std::unique_ptr<Device>> Device::open(Subsystem& subsystem, control::FileTable& files,
                                             adapter::Adapter& adapter, control::Message& reply) {
  SOFTHCA_TRY(adapter.check_alive());
  if (adapter.model().identity().allocates_queues) {
    SOFTHCA_LET(file, reopen_shared_file(subsystem, files.process()));
    reply.descriptors.push_back(std::move(file));
    return std::make_unique<Device>(subsystem, files, adapter, Mapping());
  }
  const std::size_t size = adapter.model().doorbell_bytes();
  const std::string name =
      std::string(control::uverbs_file_prefix) + std::to_string(adapter.state().index);
  SOFTHCA_LET(file, make_shared_file(name.c_str(), size));
  ::syscall(SYS_fchmod, file.get(), control::uverbs_file_mode);
  SOFTHCA_LET(doorbells, Mapping::of_file(file.get(), 0, size));
  adapter.model().prepare_pages(doorbells.data());
  // At the end of a file that cannot grow, a write that no hook sees fails.
  ::lseek(file.get(), 0, SEEK_END);
  auto device = std::make_unique<Device>(subsystem, files, adapter, std::move(doorbells));
  device->file_ = identity_of(file);
  reply.descriptors.push_back(std::move(file));
  return device;
}

Device::Device(Subsystem& subsystem, control::FileTable& files, adapter::Adapter& adapter,
               Mapping doorbells)
    : subsystem_(subsystem),
      files_(files),
      context_(
          std::make_shared<adapter::Context>(adapter, files.process(), adapter::Privilege::user)),
      doorbells_(subsystem.core.engine(), *context_, std::move(doorbells)) {
  subsystem_.devices.insert(this);
  context_->before_qp_change = [this](adapter::Handle qp) { doorbells_.catch_up(qp); };
}

Device::~Device() { subsystem_.devices.erase(this); }

Result<> Device::write(control::Message& request, control::Message& reply) {
  doorbells_.note_command();
  const ByteView body = request.body;
  SOFTHCA_LET(command, decode(body.subspan(std::min(body.size(), sizeof(CommandPrefix))),
                              context_->adapter().model()));
  const auto prefix = load_prefix<CommandPrefix>(body);
  Bytes placed;
  if (prefix.queue_address != 0) {
    placed = adapter::allocated_at(prefix.queue_address, command.data);
    command.data = placed;
  }
  if (std::holds_alternative<QueryContext>(command.request) && !request.descriptors.empty()) {
    share(request.descriptors.front());
  }
  const Result<Response> executed = execute({subsystem_.core, subsystem_.channel_writers, files_,
                                             context_, command, prefix, request, reply});
  // A firmware's verdict depends on more than the errno.
  if (!executed && std::holds_alternative<CallModel>(command.request) &&
      !executed.error().is<reasons::Busy>()) {
    reply = {.header = {.error = executed.error().error_number()},
             .body = to_bytes(executed.error())};
    return {};
  }
  SOFTHCA_LET(response, executed);
  reply.body = to_bytes(response.prefix);
  append_exactly(reply.body, response.core, command.response.core_size);
  append_exactly(reply.body, response.provider, command.response.provider_size);
  return {};
}

void Device::share(const UniqueFd& file) {
  file_ = identity_of(file);
  for (const Device* other : subsystem_.devices) {
    if (other != this && other->file_ == file_) context_->share_file_with(other->context());
  }
}

Result<> Device::add_alarm(control::Message& request) {
  if (request.descriptors.size() != 1) return refuse(reasons::SystemError{EBADF});
  // The program's page is another context's, which alone may take it away.
  if (!context_->opened) return {};
  doorbells_.add_alarm(std::move(request.descriptors[0]), load_prefix<std::uint64_t>(request.body));
  return {};
}

}  // namespace softhca::uverbs
