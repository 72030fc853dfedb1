// A daemon's life: from the socket that `run` made for it, to leaving nothing behind.
#pragma once

#include "abi/control/fabric_directory.hpp"
#include "config/description.hpp"

namespace softhca::daemon {

/// The descriptor on which a daemon finds its listening socket.
inline constexpr int listener_descriptor = 3;

struct Settings {
  control::FabricDirectory fabric;
  config::Description description;
  /// How long to stay after the last user has gone.
  Duration linger{};
};

/// Serves the fabric until it ends. The process should then exit: `down` waits for that.
Outcome<> serve(const Settings& settings);

}  // namespace softhca::daemon
