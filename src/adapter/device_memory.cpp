#include "adapter/device_memory.hpp"

namespace softhca::adapter {
namespace {

std::uint32_t pages_for(std::uint64_t length) {
  return static_cast<std::uint32_t>(page_ceil(length) / page_size());
}

}  // namespace

DeviceMemory::~DeviceMemory() {
  if (length_ != 0) adapter().device_pages.release(first_page_, pages_for(length_));
}

Result<> DeviceMemory::create(std::uint64_t length, std::uint32_t log_alignment) {
  if (length == 0) return refuse(reasons::InvalidValue{Quantity::region_length, 0});
  SOFTHCA_TRY(at_most(Quantity::region_length, length, adapter().limits().device_memory));
  SOFTHCA_TRY(at_most(Quantity::alignment, log_alignment, std::countr_zero(page_size())));
  // The first gap that fits, so that small allocations do not come to split the rest.
  NumberPool& pages = adapter().device_pages;
  pages.skip(0);
  SOFTHCA_LET(first, pages.reserve(pages_for(length)));
  first_page_ = first;
  length_ = length;
  return {};
}

}  // namespace softhca::adapter
