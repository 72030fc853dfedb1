#include "abi/uverbs/device.hpp"

#include <fcntl.h>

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
  SOFTHCA_LET(file, make_shared_file("softhca-uverbs", size));
  SOFTHCA_LET(doorbells, Mapping::of_file(file.get(), 0, size));
  adapter.model().prepare_pages(doorbells.data());
  // At the end of a file that cannot grow, a write that no hook sees fails.
  ::lseek(file.get(), 0, SEEK_END);
  reply.descriptors.push_back(std::move(file));
  return std::make_unique<Device>(subsystem, files, adapter, std::move(doorbells));
}

Device::Device(Subsystem& subsystem, control::FileTable& files, adapter::Adapter& adapter,
               Mapping doorbells)
    : subsystem_(subsystem),
      files_(files),
      context_(
          std::make_shared<adapter::Context>(adapter, files.process(), adapter::Privilege::user)),
      doorbells_(subsystem.core.engine(), *context_, std::move(doorbells)) {
  subsystem_.devices.insert(this);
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
  if (const auto* modify = std::get_if<ModifyQp>(&command.request)) doorbells_.catch_up(modify->qp);
  if (const auto* destroy = std::get_if<Destroy>(&command.request);
      destroy != nullptr && destroy->kind == ObjectKind::queue_pair) {
    doorbells_.catch_up(destroy->handle);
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

Result<> Device::add_alarm(control::Message& request) {
  if (request.descriptors.size() != 1) return refuse(reasons::SystemError{EBADF});
  doorbells_.add_alarm(std::move(request.descriptors[0]), load_prefix<std::uint64_t>(request.body));
  return {};
}

}  // namespace softhca::uverbs
