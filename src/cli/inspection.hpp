// What `status`, `log` and `top` share: fetching a report from the daemon, and printing.
#pragma once

#include "abi/control/explaining.hpp"
#include "cli/client.hpp"

namespace softhca::cli {

struct Report {
  int daemon_pid = 0;
  std::string contents;
};

/// Nothing if the fabric is not running.
Outcome<std::optional<Report>> fetch_report(const control::FabricDirectory& fabric,
                                            const control::Message& request);
Outcome<std::optional<Report>> inspect(const control::FabricDirectory& fabric,
                                       const control::Inspection& inspection);

std::string whole_text_of(const UniqueFd& file);

/// To standard output, at once.
Outcome<> print(const std::string& text);

}  // namespace softhca::cli
