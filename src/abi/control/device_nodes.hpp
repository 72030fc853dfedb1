// The names in /dev/infiniband and their device numbers, as sysfs and the preload library tell
// them.
#pragma once

#include <sys/sysmacros.h>
#include <sys/types.h>

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace softhca::control {

inline constexpr std::string_view uverbs_node_prefix = "uverbs";
inline constexpr std::string_view rdma_cm_node = "rdma_cm";

inline dev_t uverbs_device_number(std::uint32_t index) { return makedev(231, 192 + index); }
inline dev_t rdma_cm_device_number() { return makedev(10, 121); }

/// N, for "uverbsN".
inline std::optional<std::uint32_t> uverbs_index_of(std::string_view node_name) {
  if (!node_name.starts_with(uverbs_node_prefix)) return std::nullopt;
  const char* end = node_name.data() + node_name.size();
  std::uint16_t index = 0;
  const auto parsed = std::from_chars(node_name.data() + uverbs_node_prefix.size(), end, index);
  if (parsed.ec != std::errc{} || parsed.ptr != end) return std::nullopt;
  return index;
}

inline std::optional<dev_t> device_number_of_node(std::string_view node_name) {
  if (node_name == rdma_cm_node) return rdma_cm_device_number();
  if (const auto index = uverbs_index_of(node_name)) return uverbs_device_number(*index);
  return std::nullopt;
}

}  // namespace softhca::control
