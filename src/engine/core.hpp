// A whole fabric as its owner holds it: the shared state, the adapters and the timers.
// The daemon has one, and so has each embedded fabric. It is for one thread.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <unordered_map>

#include "adapter/adapter.hpp"
#include "engine/engine.hpp"
#include "engine/tap/roster.hpp"
#include "fabric/subnet.hpp"
#include "memory/shared_files.hpp"
#include "queues/slots.hpp"

namespace softhca::fabric {
class Uplink;
}

namespace softhca::link {
struct StruckPacket;
}

namespace softhca::engine {

class TapKeeper;

/// Zeroed pages of the owner that other processes can reach, for its own queues and buffers.
class SharedPages {
 public:
  SharedPages() = default;
  SharedPages(Mapping mapping, int file) : mapping_(std::move(mapping)), file_(file) {}
  SharedPages(SharedPages&&) = default;
  SharedPages& operator=(SharedPages other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(file_, other.file_);
    return *this;
  }
  ~SharedPages();

  [[nodiscard]] std::span<std::byte> bytes() const { return {mapping_.data(), mapping_.size()}; }

 private:
  Mapping mapping_;
  int file_ = -1;
};

/// Whoever explains what goes wrong in a fabric. The first two are as in Surroundings.
class Witness {
 public:
  virtual void report(const Incident& incident) = 0;
  virtual void tell(ProcessId reader, Tone tone, std::string_view text) = 0;
  /// The QP has been run, and waits for a timer.
  virtual void waits(QpName qp) = 0;
  /// Only if its process is traced.
  virtual void struck(const link::StruckPacket& packet, Instant when) = 0;

 protected:
  ~Witness() = default;
};

class Core final : private Surroundings, private memory::Directory {
 public:
  struct Options {
    std::vector<AdapterSpec> adapters;
    Topology topology;
    std::function<Instant()> clock = monotonic_now;
    Tuning tuning;
    std::uint64_t seed = 0;
    /// The link to other machines, if there is one. It outlives the fabric.
    fabric::Uplink* uplink = nullptr;
  };

  static Result<std::unique_ptr<Core>> create(Options options);
  Core(adapter::SharedFabric fabric, Options options);
  ~Core();

  [[nodiscard]] adapter::SharedFabric& fabric() { return fabric_; }
  [[nodiscard]] std::deque<adapter::Adapter>& adapters() { return adapters_; }
  [[nodiscard]] fabric::Subnet& subnet() { return *subnet_; }
  [[nodiscard]] Engine& engine() { return *engine_; }
  /// Capture and faults. A fabric that never asks has none of their costs.
  TapKeeper& taps();
  [[nodiscard]] Roster& roster() { return roster_; }
  [[nodiscard]] ProcessId self() const { return site_.locker.self; }
  Instant now() override { return options_.clock(); }

  /// Runs the timers that are due, and what executors have flagged. Returns the next deadline.
  Instant step(Instant now);
  /// Whether this process's own engine has flagged something since the last step.
  [[nodiscard]] bool woken() const { return woken_; }
  /// Rises whenever a step has run a QP.
  [[nodiscard]] std::uint64_t activity() const { return activity_; }

  /// The timers of a frozen host's QPs wait until it goes on.
  void set_host_state(std::uint8_t host, adapter::HostState state);

  /// Has the first step from `when` on run `chore`, with no lock held.
  void schedule(Instant when, std::function<void()> chore);

  Result<SharedPages> allocate(std::size_t size);

  /// An id under which `listen` hears of the events of a channel's CQs, when this process causes
  /// them.
  adapter::ChannelId open_channel(std::function<void()> listen);
  void signal(adapter::ChannelId channel) override;
  void close_channel(adapter::ChannelId channel) { channels_.erase(channel); }

  Result<ProcessId> admit(memory::SpaceHandles handles);
  /// Null if there is no such process.
  const memory::SpaceHandles* handles_of(ProcessId process);
  /// Once the process has died and its objects have gone.
  void dismiss(ProcessId process);
  [[nodiscard]] memory::SharedFiles& files() { return files_; }

  void tell(ProcessId reader, Tone tone, std::string_view text) override {
    if (witness != nullptr) witness->tell(reader, tone, text);
  }
  Witness* witness = nullptr;

 private:
  /// An adapter's index and a QP's.
  using QpAddress = std::pair<std::uint32_t, std::uint32_t>;

  Result<> start();
  void wake_owner() override { woken_ = true; }
  void report(const Incident& incident) override {
    if (witness != nullptr) witness->report(incident);
  }
  Result<memory::SpaceHandles> find_process(ProcessId process) override {
    return refuse(reasons::NoSuchObject{ObjectKind::process, raw(process)});
  }
  Result<memory::FileHandle> find_file(memory::FileId file) override { return files_.find(file); }
  bool empty_slots(ProcessId process) override { return queues::empty_slots(*engine_, process); }
  void report(const reasons::StaleKey& use) override {
    engine_->report_sparingly({.kind = Incident::Kind::stale_key, .reason = use});
  }
  void run_chores(Instant now);
  void attend_flagged(Instant now);
  /// Fires the event that moderation holds back, once its period is over.
  void time_event(adapter::Adapter& adapter, adapter::Cqn number, Instant now);
  void attend(QpAddress qp, Instant now);

  Options options_;
  adapter::SharedFabric fabric_;
  memory::SharedFiles files_;
  memory::Spaces spaces_;
  adapter::Site site_;
  std::optional<Engine> engine_;
  std::unique_ptr<Wire> wire_;
  std::deque<adapter::Adapter> adapters_;
  std::unique_ptr<fabric::Subnet> subnet_;
  std::set<std::pair<Instant, QpAddress>> timers_;
  struct Wait {
    Instant deadline;
    /// When the WQE at `position` first met no receive.
    Instant since;
    std::uint32_t position;
  };
  std::map<QpAddress, Wait> waits_;
  std::multimap<Instant, std::function<void()>> chores_;
  std::unordered_map<adapter::ChannelId, std::function<void()>> channels_;
  queues::SlotWatch slot_watch_;
  std::uint32_t last_channel_ = 0;
  std::uint64_t activity_ = 0;
  bool woken_ = false;
  Roster roster_{fabric_};
  std::unique_ptr<TapKeeper> taps_;
};

}  // namespace softhca::engine
