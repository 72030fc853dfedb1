// For subnet/courier_capture.cpp.
#pragma once

#include "link/tap/notices.hpp"

namespace softhca::engine {
using link::record_frame;
}
