// What stands behind the embedded API's handles: the fabric, its adapters, and objects' lifetimes.
#pragma once

#include <deque>

#include "adapter/context.hpp"
#include "adapter/driver.hpp"
#include "engine/core.hpp"
#include "fabric/faults/spec.hpp"
#include "softhca/fabric.hpp"

namespace softhca::embedded {

/// The embedded API on a fabric that somebody else owns and steps, and which outlives all handles.
/// Polling then runs nothing, and callbacks come from the owner's steps. Other processes share the
/// objects, so a modify or a resize can be refused with Busy.
Fabric attach(engine::Core& core);

/// As `Fabric::create`. The uplink, if there is one, leads to other machines and outlives the
/// fabric.
Result<Fabric> create(const FabricOptions& options, fabric::Uplink* uplink);

/// An adapter in the hands of its privileged consumer.
struct Device final : adapter::PageSource {
  Device(Runtime& of, adapter::Adapter& hardware);

  Result<adapter::Pages> allocate(std::size_t size) override;
  /// Refuses if a fault fails this call.
  [[nodiscard]] Result<> admit(fabric::Verb verb, std::optional<Qpn> qp = {}) const;

  Runtime& runtime;
  adapter::Adapter& adapter;
  std::size_t allocated_bytes = 0;
  std::unique_ptr<adapter::Driver> driver;
  std::optional<adapter::Context> context;
};

/// One of the adapter's objects, with all that the driver keeps for it.
struct Resource : std::enable_shared_from_this<Resource> {
  explicit Resource(Device& on) : device(on) {}
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;

  /// Destroys the adapter's object. After a refusal it is called again later.
  virtual Result<> release();

  template <class Kind, class... Arguments>
  Result<Kind*> create(Arguments&&... arguments) {
    auto created = device.context->create<Kind>(std::forward<Arguments>(arguments)...);
    if (created) object = *created;
    return created;
  }

  /// Keeps another object of the same adapter alive. Null for an empty handle.
  template <class State>
  Result<State*> use(const Handle<State>& handle) {
    if (!handle) return nullptr;
    if (&handle.state().device != &device) return refuse(reasons::NoSuchObject{State::kind, 0});
    if (handle.state().object != nullptr) SOFTHCA_TRY(handle.state().object->check_alive());
    uses.push_back(handle.state().shared_from_this());
    return &handle.state();
  }

  Device& device;
  adapter::Object* object = nullptr;
  std::vector<std::shared_ptr<Resource>> uses;
};

/// Handles keep it alive, and nothing that it owns does.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  Runtime() = default;
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  /// Makes a fabric of its own, which it must then join.
  Result<engine::Core*> build(const FabricOptions& options, fabric::Uplink* uplink);
  void join(engine::Core& core);

  [[nodiscard]] engine::Core& core() const { return *core_; }
  [[nodiscard]] std::deque<Device>& devices() { return devices_; }
  /// No other process takes part.
  [[nodiscard]] bool alone() const { return own_core_ != nullptr; }

  /// A new object's state, as its first handle holds it.
  template <class State>
  std::shared_ptr<State> make(Device& device) {
    auto* state = new State(device);
    return {grip(state), state};
  }

  /// Does the work that is due, unless that is the owner's business or already under way.
  void catch_up();
  /// Until `condition` holds, `end` has come, or nothing is left to do. True in the first case, or
  /// without a condition in the last.
  bool run(const std::function<bool()>& condition, Instant end);
  void pass_time_until(Instant when);
  /// Now and `duration` more, short of `never`.
  [[nodiscard]] Instant after(Duration duration) const;
  /// When to come back to something that another process is using.
  [[nodiscard]] Instant soon() const { return after(std::chrono::milliseconds(1)); }

 private:
  std::shared_ptr<void> grip(Resource* resource);
  void discard(std::unique_ptr<Resource> resource);
  void retry_lingering();
  Instant step();

  std::optional<Instant> virtual_now_;
  std::unique_ptr<engine::Core> own_core_;
  engine::Core* core_ = nullptr;
  std::deque<Device> devices_;
  /// Nobody wants them any more, but a window is bound to them or an executor is at work.
  std::vector<std::unique_ptr<Resource>> lingering_;
  bool stepping_ = false;
  bool retry_scheduled_ = false;
};

}  // namespace softhca::embedded
