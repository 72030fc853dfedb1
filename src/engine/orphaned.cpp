#include "engine/orphaned.hpp"

namespace softhca::engine {
namespace {

/// Nobody else is left to free their locks.
void mark_the_dead(const adapter::Site& site) {
  ProcessTable& processes = site.fabric.processes();
  processes.mark_dead(fabric_owner);
  for (std::uint32_t slot = 0; slot < processes.slots_used(); ++slot) {
    const ProcessId process = processes.running_in(slot);
    if (process == ProcessId::none || !processes.may_have_ended(process)) continue;
    const memory::Space* space = site.spaces.find(process);
    if (space == nullptr || space->process_gone()) processes.mark_dead(process);
  }
}

/// The list of QPs has died with the owner, but the table has memory only where there are some.
template <class Visitor>
void for_each_qp(const adapter::SharedFabric& fabric, AdapterState& adapter, Visitor visit) {
  constexpr auto size = static_cast<off_t>(sizeof(QpRecord));
  const auto table =
      static_cast<off_t>(address_of(adapter.qps.data()) - address_of(&fabric.state()));
  const off_t table_end = table + size * adapter::qp_capacity;
  for (off_t at = table; (at = ::lseek(fabric.file(), at, SEEK_DATA)) >= 0 && at < table_end;) {
    const off_t end = std::clamp(::lseek(fabric.file(), at, SEEK_HOLE), at + 1, table_end);
    for (off_t index = (at - table + size - 1) / size; table + index * size < end; ++index) {
      if (adapter.qps[index].identity.load() != 0) visit(adapter.qps[index]);
    }
    at = end;
  }
}

void flush(Engine& engine, AdapterState& adapter, QpRecord& qp) {
  // A command that was waiting for the QP has died with the owner, and nobody takes events.
  qp.wanted.store(false);
  const bool busy = engine.attend(adapter, qp, engine.surroundings().now()) != never;
  qp.connection.events.store(0);
  if (busy) engine.site().attend(adapter, qp);
}

}  // namespace

void fail_orphaned_qps(Engine& engine) {
  const adapter::Site& site = engine.site();
  mark_the_dead(site);
  for (AdapterState& adapter : site.fabric.adapters()) {
    for_each_qp(site.fabric, adapter, [&](QpRecord& qp) {
      if (qp.connection.state.load() == QpState::reset) return;
      qp.connection.fail();
      if (qp.owner != ProcessId::none && site.spaces.find(qp.owner) != nullptr) {
        flush(engine, adapter, qp);
      }
    });
  }
}

void flush_delegated_qps(Engine& engine) {
  for (AdapterState& adapter : engine.site().fabric.adapters()) {
    adapter.qps_to_attend.drain([&](std::uint32_t index) {
      if (adapter.qps[index].owner == engine.site().locker.self) {
        flush(engine, adapter, adapter.qps[index]);
      } else {
        adapter.qps_to_attend.add(index);
      }
    });
  }
}

}  // namespace softhca::engine
