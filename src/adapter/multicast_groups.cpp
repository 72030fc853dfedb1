#include "adapter/multicast_groups.hpp"

#include <algorithm>

namespace softhca::adapter {

Result<> MulticastGroups::attach(const Gid& group, std::uint32_t qp) {
  SOFTHCA_TRY(gate_.pass());
  auto row = rows_.find(group);
  if (row == rows_.end()) {
    if (rows_.size() == limits_.multicast_groups) {
      return refuse(reasons::Exhausted{ObjectKind::multicast_group, limits_.multicast_groups});
    }
    const auto gap =
        static_cast<std::uint32_t>(std::ranges::find(table_.groups, Gid{}) - table_.groups.begin());
    table_.groups[gap] = group;
    table_.used = std::max(table_.used.load(), gap + 1);
    row = rows_.emplace(group, gap).first;
  }
  auto& [used, qps] = table_.members[row->second];
  const auto gap =
      static_cast<std::uint32_t>(std::find(qps.begin(), qps.begin() + used, 0U) - qps.begin());
  if (gap == limits_.multicast_members) {
    return refuse(reasons::Exhausted{ObjectKind::multicast_member, limits_.multicast_members});
  }
  qps[gap] = qp;
  used = std::max(used.load(), gap + 1);
  return {};
}

void MulticastGroups::detach(const Gid& group, std::uint32_t qp) {
  const auto row = rows_.find(group);
  if (row == rows_.end()) return;
  auto& [used, qps] = table_.members[row->second];
  std::replace(qps.begin(), qps.begin() + used, qp, 0U);
  while (used != 0 && qps[used - 1] == 0) --used;
  if (used != 0) return;
  table_.groups[row->second] = {};
  rows_.erase(row);
  while (table_.used != 0 && table_.groups[table_.used - 1].empty()) --table_.used;
}

}  // namespace softhca::adapter
