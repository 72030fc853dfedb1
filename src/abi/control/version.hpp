// Which softhca this is. A fabric's processes share the layout of its state and the code that
// changes it, so all of them must have been built from the same sources.
#pragma once

#include <string>

namespace softhca::control {

/// As in "softhca 0.1.0 (sources 1a2b3c4d)". cmake/version.cmake defines it.
extern const char* const own_version;

/// In a fabric's directory: the `own_version` of its daemon.
inline constexpr const char* version_file = "/version";

/// Printable, and empty if the fabric does not say.
std::string version_of_fabric(const std::string& directory);

}  // namespace softhca::control
