// Fetching a report from the daemon, and printing it.
#pragma once

#include "abi/control/explaining.hpp"
#include "cli/client.hpp"
#include "diagnose/json.hpp"

namespace softhca::cli {

struct Report {
  int daemon_pid = 0;
  std::string contents;
};

/// Nothing if the fabric is not running.
Outcome<std::optional<Report>> inspect(const control::FabricDirectory& fabric,
                                       const control::Inspection& inspection);

/// As `status --json` prints it.
Outcome<Json> fetch_status(const control::FabricDirectory& fabric);

std::string whole_text_of(const UniqueFd& file);

/// To standard output, at once.
Outcome<> print(const std::string& text);

}  // namespace softhca::cli
