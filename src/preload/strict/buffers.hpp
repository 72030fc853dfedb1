// The buffers of outstanding requests: who else uses them, whether they change, and their poison.
// They are reached by system call, since a wrong program may have unmapped them.
#pragma once

#include "memory/range_index.hpp"
#include "preload/strict/shadow.hpp"

namespace softhca::preload::strict {

class Buffers {
 public:
  explicit Buffers(memory::Space& own) : own_(own) {}

  void add(Request& request);
  void remove(const Request& request);
  [[nodiscard]] const memory::RangeIndex<Request>& of(Role role) const {
    return by_role_[raw(role)];
  }
  /// Whether a request in that role shares a byte with this one.
  [[nodiscard]] bool overlaps(const Request& request, Role role) const;

  /// Empty if some of it cannot be read.
  [[nodiscard]] std::optional<Fingerprint> fingerprint(const Request& request) const;
  void poison(Request& request) const;
  /// Hardware leaves alone what it does not fill, so this puts back what is still poison. Unless it
  /// knows how many bytes were `filled`, a word or two after them stay as they are.
  void restore(const Request& request, std::optional<std::uint32_t> filled) const;

 private:
  memory::Space& own_;
  mutable bool spares_tails_ = false;
  std::array<memory::RangeIndex<Request>, raw(Role::receive_target) + 1> by_role_;
};

}  // namespace softhca::preload::strict
