// Random calls, valid and invalid, each made on a device and on the reference model.
#pragma once

#include <random>

#include "programs/walk/reference.hpp"

namespace programs::walk {

class Walk {
 public:
  Walk(const Port& port, unsigned seed);
  Walk(const Walk&) = delete;
  ~Walk();

  /// Makes one call, and compares all that has followed from it.
  void step();
  std::size_t count(Kind kind) const;

  /// What the walk has met, to show that it is no empty exercise.
  std::map<ibv_wc_status, int> statuses;
  std::set<ibv_event_type> events;

 private:
  /// Within each page, so that no transfer overlaps itself.
  static constexpr std::size_t sources = 0, targets = 2048, longest = 512;
  static constexpr std::uint32_t queue_depth = 8;

  std::uint32_t below(std::size_t bound) { return static_cast<std::uint32_t>(random_() % bound); }
  bool one_in(unsigned odds) { return below(odds) == 0; }
  Object* any(Kind kind, const std::function<bool(const Object&)>& suits = nullptr);
  /// Most often one of this domain.
  Object* any_in(Kind kind, const Object* pd);
  unsigned any_access();
  Bytes any_pages();
  /// Most often inside the region or window.
  std::uint64_t any_address(const Object& key, std::size_t part);
  /// Keeps what a creation gave, which must have failed with `error` unless that is 0.
  Object* adopt(Object object, void* handle, int error);

  // In objects.cpp.
  void create_simple();
  void create_region();
  void create_srq();
  void create_qp();
  void create_other_qp();
  void destroy_any();
  void destroy(Object& object);
  void reregister();
  void resize_cq();
  void set_srq_limit();
  void change_membership();

  // In traffic.cpp.
  void modify_qp();
  void query_qp();
  void post_receive();
  void post_send();
  void bind_window();
  void compare_consequences();

  std::mt19937 random_;
  Device device_;
  Mapping memory_;
  std::optional<Reference> model_;
  std::vector<ibv_qp_type> types_;
  std::uint64_t last_id_ = 0;
};

}  // namespace programs::walk
