// Memory on the adapter. Its pages lie in the device file, from which the provider maps them.
#pragma once

#include "adapter/context.hpp"

namespace softhca::adapter {

class DeviceMemory : public Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::device_memory;
  explicit DeviceMemory(Context& context) : Object(context, object_kind) {}
  ~DeviceMemory() override;

  Result<> create(std::uint64_t length, std::uint32_t log_alignment);

  /// Counted from the start of the adapter's memory. Its handle ends in this number.
  [[nodiscard]] std::uint32_t first_page() const { return first_page_; }
  [[nodiscard]] std::uint64_t length() const { return length_; }

 private:
  [[nodiscard]] std::optional<std::uint32_t> number_for_handle() const override {
    return first_page_;
  }

  std::uint32_t first_page_ = 0;
  std::uint64_t length_ = 0;
};

}  // namespace softhca::adapter
