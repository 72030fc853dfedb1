// What a program is waiting for. `status` shows all of it, and the program is told of the waits
// that will never end.
#pragma once

#include "abi/control/explaining.hpp"
#include "abi/ucma/device.hpp"
#include "diagnose/incidents.hpp"

namespace softhca::daemon {

class Hangs {
 public:
  Hangs(Scene& scene, Journal& journal, const Incidents& incidents)
      : scene_(scene), journal_(journal), incidents_(incidents) {}

  // The libraries let no destruction return before the object's events have been acknowledged.
  void destroyed(const adapter::Object& object, const adapter::EventsDelivered& delivered);
  void destroyed(const ucma::Context& id);

  Instant step(Instant now);
  [[nodiscard]] std::vector<Explanation> waits_of(ProcessId process, const ucma::Device& cm) const;

 private:
  /// A destruction that waits for a counter in the library's own object.
  struct AckWait {
    ProcessId owner;
    std::string call;
    std::string_view remedy;
    std::uint64_t counter;
    std::uint32_t delivered;
    /// The object has been freed once it no longer has its handle.
    std::uint64_t handle_address;
    std::uint32_t handle;
    bool seen = false, told = false;
  };

  /// A channel that has seemed to miss an event for so many looks, while its CQs stood still.
  struct Suspect {
    std::uint64_t progress;
    unsigned looks;
  };

  void add(AckWait wait);
  /// Nothing once the events have been acknowledged.
  [[nodiscard]] std::optional<Explanation> explain(const AckWait& wait) const;
  [[nodiscard]] std::vector<control::Wait> blocked_threads(ProcessId process) const;
  void look_for_lost_events();
  void add_qp_waits(const Qp& qp, std::vector<Explanation>& waits) const;

  Scene& scene_;
  Journal& journal_;
  const Incidents& incidents_;
  std::vector<AckWait> ack_waits_;
  std::map<adapter::ChannelId, Suspect> suspects_;
  Instant next_look_{};
};

}  // namespace softhca::daemon
