// /dev/infiniband/uverbsN: one context, and the doorbell pages that its provider maps.
#pragma once

#include <set>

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
  bool close() override { return context_->close(); }

  [[nodiscard]] adapter::Context& context() const { return *context_; }

  /// Serves doorbells that no hook has heard. Returns when to look again.
  Instant look(Instant now);
  /// Whether a doorbell has been rung since the last call.
  bool take_activity() { return std::exchange(active_, false); }

 private:
  /// A request that lay in its queue at the last look.
  struct Suspect {
    adapter::Handle qp;
    std::uint32_t position;
  };

  std::optional<std::uint32_t> unheard_request(adapter::QpRecord& qp);
  bool serve_suspects();

  Subsystem& subsystem_;
  control::FileTable& files_;
  std::shared_ptr<adapter::Context> context_;
  Mapping doorbells_;
  std::vector<Suspect> suspects_;
  Instant next_look_{};
  Instant eager_until_{};
  bool active_ = false;
  /// A CQ was busy at the last look, and its doorbell will not ring again.
  bool arming_owed_ = false;
  /// The last look had to pass over a send queue.
  bool sends_owed_ = false;
  std::uint64_t seen_packets_ = 0;
};

}  // namespace softhca::uverbs
