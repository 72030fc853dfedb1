#include "memory/space.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string>

#include "memory/mappings/address_map.hpp"
#include "memory/spaces.hpp"

namespace softhca::memory {
namespace {

/// The kernel refuses a length that is negative as a signed number.
constexpr std::size_t spoilt_length = SIZE_MAX;

std::atomic_ref<std::size_t> head_length(std::span<iovec> buffers) {
  return std::atomic_ref(buffers[1].iov_len);
}

/// The memory file passes over a page's protection. False also if the map cannot be read.
[[gnu::cold, gnu::noinline]] bool is_protected(const SpaceHandles& process, Direction direction,
                                               AddressRange bytes) {
  const std::string path = "/proc/" + std::to_string(process.pid) + "/maps";
  AddressMap map(open_file(path.c_str(), O_RDONLY));
  const int needed = direction == Direction::write ? PROT_WRITE : PROT_READ;
  const auto lacks_it = [&](const Area& area) { return (area.protection & needed) == 0; };
  // In another PID namespace the number may be somebody else's.
  return std::ranges::any_of(map.areas_in(bytes), lacks_it) &&
         !map.areas_in({process.canary, process.canary + 1}).empty();
}

}  // namespace

void spoil(std::span<iovec> buffers) { head_length(buffers).store(spoilt_length); }

/// A pid may come to name another address space, by exec or reuse. The call holds on to one address
/// space and stops at its first fault, so a byte to the canary goes first.
long move_by_pid(int pid, std::uint64_t canary, Direction direction, std::span<iovec> here,
                 std::span<iovec> there) {
  std::byte probe{};
  here[0] = {&probe, 1};
  there[0] = {pointer_to(canary), 1};
  const long moved =
      ::syscall(direction == Direction::write ? SYS_process_vm_writev : SYS_process_vm_readv, pid,
                here.data(), here.size(), there.data(), there.size(), 0L);
  return moved > 0 ? moved - 1 : -1;
}

Space::Space(Spaces& home, ProcessId process, SpaceHandles handles)
    : own_(process == home.locker().self),
      process_(process),
      slots_(home.commons().receive_slots[ProcessTable::slot_of(process)]),
      offers_(home.commons().offers[ProcessTable::slot_of(process)]),
      home_(home),
      handles_(std::move(handles)),
      pid_works_(handles_.pid != 0 && handles_.canary != 0) {}

[[gnu::noinline]] bool Space::place_slots() { return home_.directory().empty_slots(process_); }

/// `use` returns -1 for a failure. It gets a borrowed descriptor if this process has kept none, or
/// the program has closed it.
template <class Use>
long Space::with_file(UniqueFd SpaceHandles::*file, Use use) const {
  if (handles_.*file) [[likely]] {
    const long result = use((handles_.*file).get());
    if (result != -1 || errno != EBADF) return result;
  }
  const auto borrowed = home_.directory().find_process(process_);
  return use(borrowed ? (*borrowed.*file).get() : -1);
}

[[gnu::cold, gnu::noinline]] std::byte* Space::map_window(std::uint64_t offset) {
  Result<Mapping> mapping;
  with_file(&SpaceHandles::shared_file, [&](int file) {
    mapping = Mapping::of_file(file, offset >> window_shift << window_shift,
                               (1ULL << window_shift) + contiguous_bytes);
    return mapping ? 0L : -1L;
  });
  const std::lock_guard lock(mapping_);
  if (std::byte* window = window_of(offset).load()) return window;
  if (!mapping) return nullptr;
  std::byte* window = windows_.emplace_front(std::move(*mapping)).data();
  window_of(offset).store(window);
  return window;
}

long Space::move_by_pid(Direction direction, std::span<iovec> here, std::span<iovec> there) {
  if (!pid_works_.load(std::memory_order_relaxed)) return -1;
  const long moved = memory::move_by_pid(handles_.pid, handles_.canary, direction, here, there);
  if (moved >= 0) return moved;
  if (head_length(here).load() != spoilt_length) pid_works_.store(false, std::memory_order_relaxed);
  return -1;
}

Reached Space::move(Direction direction, std::uint64_t address, LocalBytes local,
                    const Permit& permit) {
  const bool writes = direction == Direction::write;
  const std::size_t tail = local.tail < local.size ? local.tail : 0;
  CallBuffers& buffers = permit.buffers;
  buffers[1].iov_base = local.data;
  buffers[2] = {local.data + local.size - tail, tail};
  // Also a fence: the owner either sees the transfer, or has changed the counter already.
  head_length(buffers).store(local.size - tail);
  if (permit.counter != nullptr && permit.counter->load() != permit.value) return Reached::busy;
  const long parts = tail == 0 ? 1 : 2;

  // The file moves at most 4 KiB at a time, and a tail by itself. One such step is cheaper than
  // process_vm_writev, and two are dearer. But only that call heeds a page's protection.
  constexpr std::size_t step = 4096;
  if (local.size > step || tail != 0 || local.unpinned || !handles_.memory_file) {
    std::array<iovec, 2> there{{{}, {pointer_to(address), local.size}}};
    const long moved = move_by_pid(direction, std::span(buffers).first(1 + parts), there);
    if (moved == static_cast<long>(local.size)) return Reached::yes;
    if (head_length(buffers).load() == spoilt_length) return Reached::busy;
    if (local.unpinned &&
        (moved >= 0 || is_protected(handles_, direction, {address, address + local.size}))) {
      return Reached::fault;
    }
  }
  const long moved = with_file(&SpaceHandles::memory_file, [&](int file) {
    return ::syscall(writes ? SYS_pwritev : SYS_preadv, file, &buffers[1], parts, address, 0L);
  });
  if (moved == static_cast<long>(local.size)) return Reached::yes;
  // A process that has no descriptor to spare leaves it to the daemon.
  if (head_length(buffers).load() == spoilt_length || (moved < 0 && errno == EBADF)) {
    return Reached::busy;
  }
  return moved == 0 ? Reached::process_gone : Reached::fault;
}

[[gnu::cold, gnu::noinline]] bool Space::process_gone() const {
  std::byte probe{};
  const long read = with_file(&SpaceHandles::memory_file, [&](int file) {
    return ::syscall(SYS_pread64, file, &probe, 1L, 0L);
  });
  return read == 0 || !home_.commons().processes.running(process_);
}

}  // namespace softhca::memory
