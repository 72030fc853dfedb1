// Announcing a copy or an atomic to everybody else who may touch the same bytes. It has two uses.
// An atomic by system call is a read and a write, and no other write to its word may come between.
// And a process that changes its mappings must know that no system call still aims at them.
// Only transfers that overlap wait for each other, so a stopped process holds up nobody else.
#pragma once

#include "memory/commons.hpp"
#include "memory/spaces.hpp"

namespace softhca::memory {

struct Piece;

constexpr ObjectId private_object(ProcessId process) { return ObjectId{raw(process)}; }
ObjectId shared_object(std::uint64_t device, std::uint64_t inode);

class Transfer {
 public:
  enum class Kind : std::uint8_t { read = 1, write, atomic };

  Transfer(const Spaces& executor, ObjectId object, std::uint64_t offset, std::size_t length,
           Kind kind) {
    start(executor, object, offset, length, kind);
  }
  /// Of the beginning of a piece.
  Transfer(const Piece& piece, std::size_t length, Kind kind);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() {
    if (slot_ == nullptr) return;
    slot_->end.store(0, std::memory_order_relaxed);
    slot_->ticket.store(0, std::memory_order_relaxed);
    slot_->turn.store(slot_->turn.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    slot_->holder.store(0, std::memory_order_release);
  }

  /// False if an earlier transfer of these bytes has not ended in time.
  explicit operator bool() const { return may_go_; }
  /// Null if it needed no announcing.
  [[nodiscard]] CallBuffers* buffers() const { return slot_ ? &slot_->buffers : nullptr; }

  /// For the owner of the bytes, who has frozen their extents. Returns once no other process can
  /// reach them by a system call that it had prepared before. A stopped one is not waited for:
  /// its call is made to fail instead.
  static void cut_off(const Spaces& owner, ObjectId object, AddressRange offsets);

 private:
  static constexpr std::uint64_t holder_of(ObjectId object, Kind kind, ProcessId process) {
    return std::uint64_t{raw(object)} << 34 | std::uint64_t{raw(kind)} << 32 | raw(process);
  }
  static TransferTable& table_of(const Spaces& executor, ObjectId object) {
    auto& tables = executor.commons().transfers;
    return tables[raw(object) % tables.size()];
  }

  void start(const Spaces& executor, ObjectId object, std::uint64_t offset, std::size_t length,
             Kind kind) {
    TransferTable& table = table_of(executor, object);
    const std::uint64_t holder = holder_of(object, kind, executor.locker().self);
    std::uint64_t free = 0;
    slot_ = &table.slots[preferred_slot];
    if (table.slots_used.load(std::memory_order_relaxed) <= preferred_slot ||
        !slot_->holder.compare_exchange_strong(free, holder)) [[unlikely]] {
      slot_ = find_slot(executor, table, holder);
      may_go_ = slot_ != nullptr;
      if (!may_go_) return;
    }
    slot_->begin.store(offset, std::memory_order_relaxed);
    // A fence: whoever still finds no range here has drawn its ticket before we look for ours.
    slot_->end.store(offset + length);
    if (kind == Kind::atomic || (kind == Kind::write && table.ordered.load())) [[unlikely]] {
      may_go_ = await_turn(executor, table, *slot_);
    }
  }
  static TransferSlot* find_slot(const Spaces& executor, TransferTable& table,
                                 std::uint64_t holder);
  static bool await_turn(const Spaces& executor, TransferTable& table, TransferSlot& slot);

  /// A thread keeps to one slot, so that its cache line stays where it is.
  [[gnu::tls_model("initial-exec")]] static inline thread_local std::uint32_t preferred_slot = 0;

  TransferSlot* slot_ = nullptr;
  bool may_go_ = true;
};

}  // namespace softhca::memory
