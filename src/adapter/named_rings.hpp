// Rings that a provider registers as a region first, and then names by that region's key.
#pragma once

#include "adapter/shared_fabric.hpp"

namespace softhca::adapter {

// Each turns its layout's offsets into `owner`'s addresses, and returns the region's bytes.
// A layout that names no region stays as it is, and the range is empty.
Result<memory::AddressRange> locate(const AdapterState& adapter, ProcessId owner, CqLayout& layout);
Result<memory::AddressRange> locate(const AdapterState& adapter, ProcessId owner,
                                    SrqLayout& layout);
Result<memory::AddressRange> locate(const AdapterState& adapter, ProcessId owner, QpLayout& layout);

}  // namespace softhca::adapter
