// The owner's side of capture and faults: it collects what executors have left, writes the capture
// file, and runs the timers.
#pragma once

#include "engine/tap/delay_line.hpp"
#include "engine/tap/injector.hpp"
#include "fabric/capture/pcapng.hpp"

namespace softhca::engine {

class TapKeeper {
 public:
  explicit TapKeeper(Core& core) : core_(core), injector_(core), delay_line_(core.engine()) {}
  TapKeeper(const TapKeeper&) = delete;
  TapKeeper& operator=(const TapKeeper&) = delete;
  ~TapKeeper() { collect(core_.now()); }

  /// A virtual clock starts in 1970.
  Result<> start_capture(const std::string& path, bool real_time = true);
  [[nodiscard]] Injector& injector() { return injector_; }

  /// Returns when to call it again.
  Instant step(Instant now);
  /// Takes what executors have left. `step` does so too.
  void collect(Instant now);
  [[nodiscard]] Instant urgent_deadline() const { return delay_line_.urgent_deadline(); }

 private:
  struct Seen {
    fabric::NoticeLabel label;
    Bytes bytes;
  };

  Result<> write(std::vector<Seen>& records);
  [[nodiscard]] std::string comment_on(const link::Record& record) const;
  void tell_all(const std::string& text);

  Core& core_;
  Injector injector_;
  DelayLine delay_line_;
  std::optional<fabric::Pcapng> capture_;
  /// What the fabric's clock lacks to count from 1970.
  Duration epoch_{};
  /// Records that may have overtaken older ones. They wait for the next look.
  std::vector<Seen> early_;
};

}  // namespace softhca::engine
