// Receive work queues, and the tables over which an RSS QP spreads its frames.
#pragma once

#include <span>
#include <vector>

#include "adapter/queue_pair.hpp"

namespace softhca::adapter {

/// As enum ibv_wq_state.
enum class WqState : std::uint8_t { reset, ready, error };

/// Aligned QP numbers, which a context's work queues take in turn. They go back after the last.
struct WqRange {
  WqRange(NumberPool& from, std::uint32_t start, std::uint32_t count)
      : pool(from), first(start), size(count) {}
  WqRange(const WqRange&) = delete;
  WqRange& operator=(const WqRange&) = delete;
  ~WqRange() { pool.release(first, size); }

  NumberPool& pool;
  std::uint32_t first, size;
  std::uint32_t used = 0;
};

/// As in a ConnectX, it is a raw packet QP that only receives. That stays in RESET until an RSS QP
/// has given it a port.
class WorkQueue : public QueuePair {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::work_queue;
  explicit WorkQueue(Context& context) : QueuePair(context, object_kind) {}
  ~WorkQueue() override;

  Result<> create(ProtectionDomain& domain, CompletionQueue& cq, const WqLayout& layout);

  // After Busy, repeat these calls.
  Result<> change(std::optional<WqState> current, std::optional<WqState> wanted);
  Result<> move_to(PortNumber port);

 private:
  Result<> drive_qp(WqState state);

  std::shared_ptr<WqRange> range_;
  WqState state_ = WqState::reset;
  PortNumber port_ = 0;
};

class IndirectionTable : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::indirection_table;
  explicit IndirectionTable(Context& context) : Object(context, object_kind) {}
  ~IndirectionTable() override;

  /// They are a power of two. Unless `Limits::free_indirection` says otherwise, their numbers must
  /// run on from a multiple of that.
  Result<> create(std::span<WorkQueue* const> queues);

  [[nodiscard]] const std::vector<Use<WorkQueue>>& queues() const { return queues_; }
  [[nodiscard]] bool overlaps(const IndirectionTable& other) const;
  [[nodiscard]] std::uint32_t first_row() const { return first_row_; }

 private:
  std::vector<Use<WorkQueue>> queues_;
  std::uint32_t first_row_ = 0;
};

}  // namespace softhca::adapter
