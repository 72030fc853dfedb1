// /dev/infiniband/uverbsN: one context, and the doorbell pages that its provider maps.
#pragma once

#include <set>

#include "abi/uverbs/doorbell_watch.hpp"
#include "abi/uverbs/event_files.hpp"

namespace softhca::uverbs {

class Device;

/// What all of a daemon's uverbs files share.
struct Subsystem {
  engine::Core& core;
  ChannelWriters channel_writers;
  std::set<Device*> devices;
  std::uint64_t openings = 0;
};

class Device final : public control::DeviceFile {
 public:
  /// Adds the program's descriptor to `reply`: a memfd, so that the real mmap works on it.
  static Result<std::unique_ptr<Device>> open(Subsystem& subsystem, control::FileTable& files,
                                              adapter::Adapter& adapter, control::Message& reply);
  Device(Subsystem& subsystem, control::FileTable& files, adapter::Adapter& adapter,
         Mapping doorbells);
  ~Device() override;

  Result<> write(control::Message& request, control::Message& reply) override;
  Result<> add_alarm(control::Message& request) override;
  bool close() override { return context_->close(); }

  [[nodiscard]] adapter::Context& context() const { return *context_; }

  /// Serves doorbells that no hook has heard. Returns when to look again.
  Instant look(Instant now) { return doorbells_.look(now); }
  /// Whether a doorbell has been rung since the last call.
  bool take_activity() { return doorbells_.take_activity(); }

 private:
  /// The program imports a device, by a descriptor that another process may have opened.
  void share(const UniqueFd& file);

  Subsystem& subsystem_;
  control::FileTable& files_;
  std::shared_ptr<adapter::Context> context_;
  DoorbellWatch doorbells_;
  /// The memfd that the program holds.
  adapter::FileIdentity file_;
};

}  // namespace softhca::uverbs
