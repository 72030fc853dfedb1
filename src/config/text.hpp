// The pieces of base/text.hpp, under this folder's name.
#pragma once

#include "base/text.hpp"

namespace softhca::config {

using softhca::list_of;
using softhca::lowercase;
using softhca::parse_number;
using softhca::split;
using softhca::suggestion;

}  // namespace softhca::config
