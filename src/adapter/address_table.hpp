// An Ethernet port's table of source MACs, or of VLANs: reference-counted rows that paths use.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "adapter/number_pool.hpp"

namespace softhca::adapter {

class AddressTable {
 public:
  /// The row stays while anybody holds it.
  using Row = std::shared_ptr<const std::uint64_t>;

  AddressTable(ObjectKind kind, std::size_t capacity, AllocationGate& gate)
      : kind_(kind), capacity_(capacity), gate_(gate) {}

  Result<Row> hold(std::uint64_t value) {
    SOFTHCA_TRY(gate_.pass());
    std::erase_if(rows_, [](const auto& row) { return row.second.expired(); });
    if (const auto found = rows_.find(value); found != rows_.end()) return found->second.lock();
    if (rows_.size() == capacity_) return refuse(reasons::Exhausted{kind_, capacity_});
    Row row = std::make_shared<const std::uint64_t>(value);
    rows_.emplace(value, row);
    return row;
  }

  /// Each value in the table, and how many paths use it.
  [[nodiscard]] std::map<std::uint64_t, long> references() const {
    std::map<std::uint64_t, long> counts;
    for (const auto& [value, row] : rows_) {
      if (!row.expired()) counts.emplace(value, row.use_count());
    }
    return counts;
  }

 private:
  ObjectKind kind_;
  std::size_t capacity_;
  AllocationGate& gate_;
  std::map<std::uint64_t, std::weak_ptr<const std::uint64_t>> rows_;
};

}  // namespace softhca::adapter
