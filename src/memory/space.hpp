// One process's memory, as reached from this process.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/bytes.hpp"
#include "base/system.hpp"

namespace softhca::memory {

/// A process's shared file is this large and sparse: a shared page lies at offset = address.
inline constexpr std::uint64_t shared_file_size = 1ULL << 48;

/// What a process hands over so that others can reach it.
struct SpaceHandles {
  UniqueFd shared_file;
  /// Its /proc/self/mem, which dies with the address space.
  UniqueFd memory_file;
  int pid = 0;
  /// A page at a random address that only this address space has; 0 if there is none.
  std::uint64_t canary = 0;
};

enum class Reached : std::uint8_t { yes, fault, process_gone };

/// Bytes of this process. The last `tail` of them are moved after the rest.
struct LocalBytes {
  std::byte* data;
  std::size_t size;
  std::size_t tail = 0;
  /// The other side is not pinned, so its present protection counts.
  bool unpinned = false;
};

class Space {
 public:
  enum class Kind : std::uint8_t {
    peer,
    /// This process, a program that may unmap what it has registered.
    own,
    /// This process, a privileged consumer whose buffers outlive their regions.
    trusted,
  };

  /// A pointer from `queue` or `shared` is good for this many bytes.
  static constexpr std::uint64_t contiguous_bytes = 1ULL << 28;

  Space(Kind kind, SpaceHandles handles, Mapping window_table);
  static Result<std::unique_ptr<Space>> open(Kind kind, SpaceHandles handles);

  [[nodiscard]] bool is_own() const { return kind_ != Kind::peer; }
  [[nodiscard]] const SpaceHandles& handles() const { return handles_; }

  /// A queue buffer or doorbell record. Null if it cannot be mapped.
  std::byte* queue(std::uint64_t address) {
    // A second mapping of a line that the provider also uses would cost cache misses.
    return is_own() ? pointer_to(address) : through_window(address);
  }
  /// Payload in shared pages. Null if it cannot be mapped.
  std::byte* shared(std::uint64_t address) {
    return kind_ == Kind::trusted ? pointer_to(address) : through_window(address);
  }

  /// Any memory of the process, by system call. `local` need not be valid either.
  Reached read(std::uint64_t address, LocalBytes local);
  Reached write(std::uint64_t address, LocalBytes local);
  /// The same for shared pages, and much cheaper.
  [[nodiscard]] bool read_shared(std::uint64_t address, LocalBytes local) const;
  [[nodiscard]] bool write_shared(std::uint64_t address, LocalBytes local) const;

  [[nodiscard]] bool process_gone() const;

 private:
  static constexpr unsigned window_shift = 29;
  static constexpr std::uint64_t window_count = shared_file_size >> window_shift;

  std::atomic<std::byte*>& window_of(std::uint64_t address) {
    return reinterpret_cast<std::atomic<std::byte*>*>(
        window_table_.data())[(address >> window_shift) % window_count];
  }
  std::byte* through_window(std::uint64_t address) {
    std::byte* window = window_of(address).load(std::memory_order_acquire);
    if (window == nullptr) [[unlikely]] {
      window = map_window(address);
      if (window == nullptr) return nullptr;
    }
    return window + address % (1ULL << window_shift);
  }
  std::byte* map_window(std::uint64_t address);
  /// Empty if the file must do it.
  std::optional<Reached> move_by_pid(long call, std::uint64_t address, LocalBytes local);

  Kind kind_;
  Mapping window_table_;
  SpaceHandles handles_;
  std::atomic<bool> pid_works_;
  std::mutex mapping_;
  std::vector<Mapping> windows_;
};

}  // namespace softhca::memory
