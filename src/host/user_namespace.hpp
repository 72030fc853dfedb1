// Making namespaces without privileges.
#pragma once

#include "base/complaint.hpp"

namespace softhca::host {

/// Gives this process new namespaces, by the flags of `unshare`. If it lacks the privileges to make
/// and use them, they lie in a new user namespace in which it keeps its user and group; then the
/// result is true.
Outcome<bool> unshare_as_any_user(int kinds);

}  // namespace softhca::host
