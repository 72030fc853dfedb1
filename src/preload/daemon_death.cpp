#include "preload/daemon_death.hpp"

#include "engine/orphaned.hpp"
#include "preload/explanations.hpp"
#include "preload/session.hpp"

namespace softhca::preload {
namespace {

constinit std::atomic<Instant> death_noticed{never};

}  // namespace

bool polling_is_in_vain() {
  constexpr Duration grace = std::chrono::seconds(1);
  const Instant noticed = death_noticed.load();
  if (noticed == never || monotonic_now() - noticed < grace) return false;
  errno = EIO;
  return true;
}

bool face_daemons_death() {
  Session* session = Session::current();
  if (session == nullptr) return false;
  engine::Engine& engine = session->engine();
  if (!engine::owner_has_died(engine.site().fabric.processes())) return false;

  // Flushing wakes the owner, which leads back here.
  [[gnu::tls_model("initial-exec")]] static thread_local constinit bool flushing = false;
  if (std::exchange(flushing, true)) return true;
  // The child of a fork gets no session of a dead daemon, so it never comes this far.
  static constinit std::mutex mutex;
  const int saved = errno;
  const std::lock_guard lock(mutex);
  if (death_noticed.load() == never) {
    death_noticed = monotonic_now();
    explanations::say("the fabric's daemon has ended, so its adapters have failed");
    engine::fail_orphaned_qps(engine);
  }
  engine::flush_delegated_qps(engine);
  errno = saved;
  flushing = false;
  return true;
}

}  // namespace softhca::preload
