// Answers to device and port queries, kept while they cannot have changed.
// Providers ask both again for each QP that they connect.
#pragma once

#include <map>
#include <tuple>

#include "abi/uverbs/requests.hpp"

namespace softhca::preload {

class QueryCache {
 public:
  /// What an answer depends on.
  using Version = std::array<std::uint64_t, 3>;
  struct Entry {
    Version version{};
    /// Empty until the daemon has answered under `version`.
    Bytes reply;
  };

  /// Null if the command is no such query.
  Entry* find(const adapter::SharedFabric& fabric, std::uint32_t adapter,
              const uverbs::Command& command) {
    const auto* of_port = std::get_if<uverbs::QueryPort>(&command.request);
    if (of_port == nullptr && !std::holds_alternative<uverbs::QueryDevice>(command.request))
      return nullptr;
    const int number = of_port != nullptr ? of_port->port : -1;
    const auto& counts = fabric.adapters()[adapter].port(static_cast<PortNumber>(number)).counts;
    const Version now{fabric.state().topology, counts[raw(adapter::Count::bad_pkey)],
                      counts[raw(adapter::Count::bad_qkey)]};
    Entry& entry =
        entries_[{adapter, number, command.response.core_size, command.response.provider_size}];
    if (entry.version != now) entry = {now, {}};
    return &entry;
  }

 private:
  std::map<std::tuple<std::uint32_t, int, std::uint32_t, std::uint32_t>, Entry> entries_;
};

}  // namespace softhca::preload
