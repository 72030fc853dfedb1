// What the debugger knows, as JSON for the command line.
#pragma once

#include "daemon/debugger/journal.hpp"

namespace softhca::daemon {

/// One object a line, for each entry after that sequence number.
std::string log_lines(const Journal& journal, std::uint64_t after);

}  // namespace softhca::daemon
