// Which ids hold which ports, in all port spaces.
#pragma once

#include <unordered_map>

#include "cm/rdma_cm/id.hpp"

namespace softhca::cm {

class PortTable {
 public:
  /// Linux's usual range.
  static constexpr std::uint16_t first_ephemeral = 32768;
  static constexpr std::uint16_t last_ephemeral = 60999;

  explicit PortTable(std::uint64_t seed);

  /// Gives the id the port that its source names, or any if that is 0, and completes the source.
  Result<> claim(Id& id);
  /// A listener shares its address with nobody, whatever it allowed before.
  [[nodiscard]] Result<> check_exclusive(const Id& id) const;
  void release(Id& id);

  [[nodiscard]] std::span<Id* const> holders(std::uint64_t service) const;

 private:
  [[nodiscard]] Result<> check_sharing(const Id& id, std::uint64_t service, bool reuse) const;
  Result<std::uint16_t> pick_ephemeral(const Id& id, PortSpace space);

  std::unordered_map<std::uint64_t, std::vector<Id*>> holders_;
  /// Ports are taken in turn, so that a search seldom meets a used one.
  std::uint16_t last_picked_;
};

}  // namespace softhca::cm
