// What makes a seed repeat its faults. PIDs, QPNs and first PSNs differ from run to run, so the
// fabric's owner gives each process and QP a label that does not. All zero is empty.
#pragma once

#include <array>
#include <atomic>

#include "base/chance.hpp"
#include "base/process_table.hpp"

namespace softhca::fabric {

/// Where a packet or a request stands among those of a QP.
struct Position {
  enum class Sequence : std::uint8_t { sent_psn, received_psn, request, receive };

  std::uint8_t adapter = 0;
  std::uint32_t qp = 0;
  Sequence sequence{};
  /// A PSN, a position in the send queue, or a count of receives.
  std::uint32_t index = 0;
};

class Flows {
 public:
  struct Qp {
    /// Its adapter and its number.
    std::atomic<std::uint32_t> key;
    std::uint32_t first_sent_psn, first_received_psn;
    std::atomic<std::uint32_t> receives;
    std::uint64_t label;
  };

  std::uint64_t& label_of(ProcessId process) { return processes_[ProcessTable::slot_of(process)]; }

  /// It takes the place of any other QP that shares its slot.
  void add(std::uint8_t adapter, std::uint32_t qp, std::uint64_t label);
  /// Null if it has no label.
  Qp* find(std::uint8_t adapter, std::uint32_t qp);

  /// A PSN counts from the flow's first.
  std::uint32_t place_of(const Position& position);
  /// The same in each run for the same place in the same flow. Without a label it goes by the QPN.
  Chance chance_at(Chance dice, const Position& position);

  /// How often a fault has struck the packet that `packet` stands for. It may forget.
  [[nodiscard]] std::uint32_t strikes_of(std::uint64_t packet) const;
  void count_strike(std::uint64_t packet);

 private:
  static constexpr std::uint64_t count_mask = 0xffff;

  static std::uint32_t key_of(std::uint8_t adapter, std::uint32_t qp) { return qp << 8 | adapter; }
  Qp& slot_of(std::uint8_t adapter, std::uint32_t qp) {
    return qps_[(qp + adapter * 4099U) % qps_.size()];
  }

  std::array<std::uint64_t, ProcessTable::capacity> processes_;
  std::array<Qp, 1 << 16> qps_;
  /// Each has a packet's upper bits, and its count.
  std::array<std::atomic<std::uint64_t>, count_mask + 1> strikes_;
};

}  // namespace softhca::fabric
