#include "abi/uverbs/device.hpp"

#include <fcntl.h>

#include "abi/uverbs/handlers.hpp"
#include "abi/uverbs/methods.hpp"
#include "adapter/queue_pair.hpp"

namespace softhca::uverbs {
namespace {

using namespace std::chrono_literals;

constexpr Duration idle_look = 100ms;
/// Looks are rarer in a context with more queues than this, so that they stay a small load.
constexpr std::size_t queues_per_idle_look = 4096;
/// For a program that rings unheard, until it has been quiet for `eagerness`.
constexpr Duration eager_look = 100us;
constexpr Duration eagerness = 200ms;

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
      doorbells_(std::move(doorbells)) {
  subsystem_.devices.insert(this);
}

Device::~Device() { subsystem_.devices.erase(this); }

Result<> Device::write(control::Message& request, control::Message& reply) {
  active_ = true;
  const ByteView body = request.body;
  SOFTHCA_LET(command, decode(body.subspan(std::min(body.size(), sizeof(CommandPrefix))),
                              context_->adapter().model()));
  const auto prefix = load_prefix<CommandPrefix>(body);
  Bytes placed;
  if (prefix.queue_address != 0) {
    placed = adapter::allocated_at(prefix.queue_address, command.data);
    command.data = placed;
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

/// A long copy keeps a request in its place too. To join in would only get in its poster's way.
std::optional<std::uint32_t> Device::unheard_request(adapter::QpRecord& qp) {
  engine::Engine& engine = subsystem_.core.engine();
  if (qp.sending.lock.held(engine.site().fabric.processes())) {
    sends_owed_ = true;
    return std::nullopt;
  }
  return engine.unrung_request(context_->adapter().state(), qp);
}

/// A request that has not moved since the last look is not on its way to a hook.
bool Device::serve_suspects() {
  engine::Engine& engine = subsystem_.core.engine();
  adapter::AdapterState& state = context_->adapter().state();
  bool served = false;
  for (const Suspect& suspect : std::exchange(suspects_, {})) {
    const auto qp = context_->find<adapter::QueuePair>(suspect.qp);
    if (qp && unheard_request((*qp)->core().record()) == suspect.position) {
      engine.ring(state, (*qp)->core().record());
      served = served || (*qp)->core().record().sending.state.next != suspect.position;
    }
  }
  return served;
}

Instant Device::look(Instant now) {
  if (context_->count(ObjectKind::queue_pair) + context_->count(ObjectKind::shared_receive_queue) ==
          0 ||
      context_->closing()) {
    return never;
  }
  if (now < next_look_) return next_look_;

  engine::Engine& engine = subsystem_.core.engine();
  adapter::AdapterState& state = context_->adapter().state();
  adapter::Doorbells rung = context_->adapter().model().take_doorbells(doorbells_.data());
  if (std::exchange(sends_owed_, false)) rung.send = true;
  // Such a doorbell is always heard, but a stopped sender may have been holding the CQ.
  const bool by_command = context_->adapter().model().identity().rings_by_command;
  if (by_command) rung = {.arm = true};
  if (std::exchange(arming_owed_, false) || rung.arm) {
    context_->for_each<adapter::CompletionQueue>([&](const adapter::CompletionQueue& cq) {
      if (by_command && cq.record().arm_owed.load() == Notify::none) return;
      if (cq.record().channel != adapter::ChannelId::none &&
          !engine.arm(state, cq.record(), Notify::none)) {
        arming_owed_ = true;
      }
    });
  }
  if (serve_suspects()) eager_until_ = now + eagerness;
  if (rung.send) {
    // Some models cannot tell whether a doorbell has been rung, and always say so.
    std::uint64_t packets = 0;
    context_->for_each<adapter::QueuePair>([&](const adapter::QueuePair& qp) {
      for (const adapter::Traffic& traffic : qp.core().record().sending.traffic) {
        packets += traffic.sent_packets.get();
      }
      if (const auto position = unheard_request(qp.core().record())) {
        suspects_.push_back({qp.handle(), *position});
      }
    });
    if (std::exchange(seen_packets_, packets) != packets) active_ = true;
  }
  const std::size_t walked = (rung.arm ? context_->count(ObjectKind::completion_queue) : 0) +
                             (rung.send ? context_->count(ObjectKind::queue_pair) : 0);
  const Duration rest = idle_look * static_cast<int>(1 + walked / queues_per_idle_look);
  next_look_ = now + (now < eager_until_ || !suspects_.empty() ? eager_look : rest);
  return next_look_;
}

}  // namespace softhca::uverbs
