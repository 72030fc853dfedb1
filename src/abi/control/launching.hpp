// What `run` puts in a program's environment, beside the fabric's directory.
#pragma once

#include <algorithm>
#include <string_view>

namespace softhca::control {

inline constexpr std::string_view library_name = "libsofthca-preload.so";
/// It lies beside the other.
inline constexpr std::string_view strict_library_name = "libsofthca-strict.so";

/// How the names of all our variables start.
inline constexpr std::string_view variable_prefix = "SOFTHCA_";
/// Under `--sticky`: our entries of LD_PRELOAD.
inline constexpr const char* sticky_variable = "SOFTHCA_STICKY";
/// Under `--allow-user`: the uid of the fabric's owner, whom the other users are to trust.
inline constexpr const char* owner_variable = "SOFTHCA_OWNER";
/// The list of `--no-access`.
inline constexpr const char* no_access_variable = "SOFTHCA_NO_ACCESS";
/// For ASAN_OPTIONS. AddressSanitizer otherwise insists on being the first library.
inline constexpr std::string_view sanitizer_option = "verify_asan_link_order=0";

/// Visits the entries of an LD_PRELOAD that are not ours.
template <class Visit>
void for_each_other_preload(std::string_view list, Visit visit) {
  while (!list.empty()) {
    const std::string_view entry = list.substr(0, list.find_first_of(" :"));
    list.remove_prefix(std::min(entry.size() + 1, list.size()));
    const std::string_view name = entry.substr(entry.rfind('/') + 1);
    if (!entry.empty() && name != library_name && name != strict_library_name) visit(entry);
  }
}

}  // namespace softhca::control
