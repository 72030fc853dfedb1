// Which of an adapter's QPs are attached to which multicast groups.
#pragma once

#include <map>

#include "adapter/number_pool.hpp"

namespace softhca::adapter {

/// Groups belong to QPs, not to ports, so they follow a QP to whichever port it is on.
class MulticastGroups {
 public:
  MulticastGroups(MulticastTable& table, const Limits& limits, AllocationGate& gate)
      : table_(table), limits_(limits), gate_(gate) {}

  Result<> attach(const Gid& group, std::uint32_t qp);
  void detach(const Gid& group, std::uint32_t qp);
  [[nodiscard]] std::size_t size() const { return rows_.size(); }

 private:
  MulticastTable& table_;
  const Limits& limits_;
  AllocationGate& gate_;
  std::map<Gid, std::uint32_t> rows_;
};

}  // namespace softhca::adapter
