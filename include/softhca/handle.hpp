// What the embedded API's objects have in common: each is a shared handle on hidden state.
#pragma once

#include <memory>
#include <utility>

namespace softhca::embedded {

class Runtime;
struct Device;
struct DomainState;
struct XrcDomainState;
struct RegionState;
struct WindowState;
struct CqState;
struct SrqState;
struct PairState;
struct FlowState;
struct RangeState;

/// Says so, and aborts.
[[noreturn]] void used_empty_handle();

/// Copies name the same object. It is destroyed once its last handle has gone and no other object
/// uses it, so handles may go in any order. A handle starts empty; assigning `{}` empties it.
template <class State>
class Handle {
 public:
  Handle() = default;
  explicit Handle(std::shared_ptr<State> state) : state_(std::move(state)) {}

  explicit operator bool() const { return state_ != nullptr; }

  /// For the library itself.
  [[nodiscard]] State& state() const {
    if (state_ == nullptr) used_empty_handle();
    return *state_;
  }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace softhca::embedded
