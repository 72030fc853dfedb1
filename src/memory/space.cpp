#include "memory/space.hpp"

#include <sys/uio.h>

#include <array>

#include "base/result.hpp"

namespace softhca::memory {
namespace {

enum class Way : std::uint8_t { in, out };

/// The file moves at most 4 KiB at a time, and a tail by itself. One such step is cheaper than
/// process_vm_writev with its canary, and two are dearer.
bool is_one_step_for_the_file(LocalBytes local) {
  constexpr std::size_t step = 4096;
  return local.size <= step && (local.tail == 0 || local.tail >= local.size);
}

Reached move_by_file(Way way, const UniqueFd& file, std::uint64_t address, LocalBytes local) {
  long moved = 0;
  if (local.tail == 0 || local.tail >= local.size) {
    moved = ::syscall(way == Way::in ? SYS_pread64 : SYS_pwrite64, file.get(), local.data,
                      local.size, address);
  } else {
    const std::size_t head = local.size - local.tail;
    const std::array<iovec, 2> parts{{{local.data, head}, {local.data + head, local.tail}}};
    moved = ::syscall(way == Way::in ? SYS_preadv : SYS_pwritev, file.get(), parts.data(),
                      parts.size(), address, 0L);
  }
  if (moved == static_cast<long>(local.size)) return Reached::yes;
  return moved == 0 ? Reached::process_gone : Reached::fault;
}

}  // namespace

Space::Space(Kind kind, SpaceHandles handles, Mapping window_table)
    : kind_(kind),
      window_table_(std::move(window_table)),
      handles_(std::move(handles)),
      pid_works_(handles_.pid != 0 && handles_.canary != 0) {}

Result<std::unique_ptr<Space>> Space::open(Kind kind, SpaceHandles handles) {
  SOFTHCA_LET(table, Mapping::anonymous(window_count * sizeof(std::byte*)));
  return std::make_unique<Space>(kind, std::move(handles), std::move(table));
}

[[gnu::cold, gnu::noinline]] std::byte* Space::map_window(std::uint64_t address) {
  const std::lock_guard lock(mapping_);
  if (std::byte* window = window_of(address).load()) return window;
  auto mapping =
      Mapping::of_file(handles_.shared_file.get(), address >> window_shift << window_shift,
                       (1ULL << window_shift) + contiguous_bytes);
  if (!mapping) return nullptr;
  std::byte* window = windows_.emplace_back(std::move(*mapping)).data();
  window_of(address).store(window);
  return window;
}

/// A pid may come to name another address space, by exec or reuse. The call holds on to one
/// address space and stops at its first fault, so a byte to the canary goes first.
std::optional<Reached> Space::move_by_pid(long call, std::uint64_t address, LocalBytes local) {
  // Only these calls heed a page's protection.
  const bool wanted = !is_one_step_for_the_file(local) || local.unpinned;
  if (!wanted || !pid_works_.load(std::memory_order_relaxed)) return std::nullopt;
  std::byte probe{};
  const std::size_t head = local.size - local.tail;
  const std::array<iovec, 3> here{
      {{&probe, 1}, {local.data, head}, {local.data + head, local.tail}}};
  const std::array<iovec, 2> there{
      {{pointer_to(handles_.canary), 1}, {pointer_to(address), local.size}}};
  const long moved =
      ::syscall(call, handles_.pid, here.data(), here.size(), there.data(), there.size(), 0L);
  if (moved <= 0) pid_works_.store(false, std::memory_order_relaxed);
  if (moved == static_cast<long>(local.size + 1)) return Reached::yes;
  return moved > 0 && local.unpinned ? std::optional(Reached::fault) : std::nullopt;
}

Reached Space::read(std::uint64_t address, LocalBytes local) {
  if (const auto moved = move_by_pid(SYS_process_vm_readv, address, local)) return *moved;
  return move_by_file(Way::in, handles_.memory_file, address, local);
}

Reached Space::write(std::uint64_t address, LocalBytes local) {
  if (const auto moved = move_by_pid(SYS_process_vm_writev, address, local)) return *moved;
  return move_by_file(Way::out, handles_.memory_file, address, local);
}

bool Space::read_shared(std::uint64_t address, LocalBytes local) const {
  return move_by_file(Way::in, handles_.shared_file, address, local) == Reached::yes;
}

bool Space::write_shared(std::uint64_t address, LocalBytes local) const {
  return move_by_file(Way::out, handles_.shared_file, address, local) == Reached::yes;
}

[[gnu::cold, gnu::noinline]] bool Space::process_gone() const {
  std::byte probe{};
  return move_by_file(Way::in, handles_.memory_file, 0, {&probe, 1}) == Reached::process_gone;
}

}  // namespace softhca::memory
