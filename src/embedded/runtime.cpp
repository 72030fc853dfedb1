#include "embedded/runtime.hpp"

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "engine/tap/tap_keeper.hpp"

namespace softhca::embedded {

void used_empty_handle() {
  std::fputs("softhca: an empty handle was used\n", stderr);
  std::abort();
}

Fabric attach(engine::Core& core) {
  auto runtime = std::make_shared<Runtime>();
  runtime->join(core);
  return Fabric(runtime);
}

Device::Device(Runtime& of, adapter::Adapter& hardware)
    : runtime(of),
      adapter(hardware),
      driver(hardware.model().open_driver(*this)),
      context(std::in_place, hardware, of.core().self(), adapter::Privilege::privileged) {}

Result<adapter::Pages> Device::allocate(std::size_t size) {
  SOFTHCA_TRY(adapter.check_alive());
  SOFTHCA_TRY(adapter.gate.pass());
  SOFTHCA_LET(pages, runtime.core().allocate(size));
  allocated_bytes += pages.bytes().size();
  const auto give_back = [this](engine::SharedPages* owned) {
    allocated_bytes -= owned->bytes().size();
    delete owned;
  };
  const std::shared_ptr<engine::SharedPages> owner(new auto(std::move(pages)), give_back);
  return adapter::Pages(owner, owner->bytes().data());
}

Result<> Resource::release() {
  // Without a context the fabric is ending, and has taken its objects with it.
  if (object != nullptr && device.context) SOFTHCA_TRY(device.context->destroy(*object));
  object = nullptr;
  return {};
}

Runtime::~Runtime() {
  for (Device& device : devices_) device.context.reset();
  retry_lingering();
}

Result<engine::Core*> Runtime::build(const FabricOptions& options, fabric::Uplink* uplink) {
  if (options.adapters.empty()) return refuse(reasons::InvalidValue{Quantity::adapters, 0});
  engine::Core::Options wanted{.adapters = options.adapters, .topology = options.topology};
  wanted.seed = options.seed;
  wanted.uplink = uplink;
  if (options.clock == Clock::virtual_time) {
    virtual_now_.emplace();
    wanted.clock = [this] { return *virtual_now_; };
  }
  // A burst has at least one packet.
  if (options.single_packets || options.packets_per_turn != 0) wanted.tuning.burst_bytes = 0;
  if (options.packets_per_turn != 0) wanted.tuning.bursts_per_turn = options.packets_per_turn;
  SOFTHCA_LET(core, engine::Core::create(std::move(wanted)));
  own_core_ = std::move(core);
  if (!options.capture.empty()) {
    SOFTHCA_TRY(own_core_->taps().start_capture(options.capture, !virtual_now_));
  }
  return own_core_.get();
}

void Runtime::join(engine::Core& core) {
  core_ = &core;
  for (adapter::Adapter& adapter : core.adapters()) devices_.emplace_back(*this, adapter);
}

std::shared_ptr<void> Runtime::grip(Resource* resource) {
  // In this order, so that the fabric outlives the object.
  struct Grip {
    std::shared_ptr<Runtime> runtime;
    std::shared_ptr<Resource> resource;
  };
  const auto unwanted = [this](Resource* last) { discard(std::unique_ptr<Resource>(last)); };
  return std::make_shared<Grip>(Grip{shared_from_this(), {resource, unwanted}});
}

void Runtime::discard(std::unique_ptr<Resource> resource) {
  const bool window = resource->object != nullptr && resource->device.context &&
                      resource->object->kind() == ObjectKind::window;
  const Result<> released = resource->release();
  if (released) {
    resource.reset();
    if (window) retry_lingering();
    return;
  }
  lingering_.push_back(std::move(resource));
  if (!released.error().is<reasons::Busy>() || std::exchange(retry_scheduled_, true)) return;
  core_->schedule(soon(), [weak = weak_from_this()] {
    if (const auto runtime = weak.lock()) {
      runtime->retry_scheduled_ = false;
      runtime->retry_lingering();
    }
  });
}

void Runtime::retry_lingering() {
  for (std::unique_ptr<Resource>& resource : std::exchange(lingering_, {})) {
    discard(std::move(resource));
  }
}

Instant Runtime::step() {
  if (std::exchange(stepping_, true)) return never;
  // Also if a callback throws.
  const auto stop = [](bool* flag) { *flag = false; };
  const std::unique_ptr<bool, decltype(stop)> stepping(&stepping_, stop);
  retry_lingering();
  return core_->step(core_->now());
}

void Runtime::catch_up() {
  if (!alone()) return;
  // A callback may drop the last handle.
  const auto keep = shared_from_this();
  step();
}

Instant Runtime::after(Duration duration) const {
  const Instant now = core_->now();
  // Timers must still be able to count on from there.
  constexpr Instant end_of_time = never - std::chrono::hours(24);
  return now + std::clamp(duration, Duration{}, std::max(end_of_time - now, Duration{}));
}

void Runtime::pass_time_until(Instant when) {
  if (virtual_now_) {
    virtual_now_ = std::max(*virtual_now_, when);
  } else {
    std::this_thread::sleep_for(when - core_->now());
  }
}

bool Runtime::run(const std::function<bool()>& condition, Instant end) {
  const auto keep = shared_from_this();
  for (;;) {
    Instant next = step();
    if (condition) {
      if (condition()) return true;
      // The condition may have posted something, or run the fabric itself.
      const std::uint64_t activity = core_->activity();
      next = step();
      if (core_->activity() != activity) next = std::min(next, core_->now());
    }
    if (next == never) return !condition;
    pass_time_until(std::min(next, end));
    if (next > end) return false;
  }
}

}  // namespace softhca::embedded
