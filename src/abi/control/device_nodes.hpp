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
inline constexpr std::string_view umad_node_prefix = "umad";
inline constexpr std::string_view issm_node_prefix = "issm";
inline constexpr std::string_view rdma_cm_node = "rdma_cm";

/// An open uverbsN is a memfd with this mode, named this and N. So a process that is handed one
/// can tell.
inline constexpr mode_t uverbs_file_mode = 01600;
inline constexpr std::string_view uverbs_file_prefix = "softhca-uverbs";

inline dev_t uverbs_device_number(std::uint32_t index) { return makedev(231, 192 + index); }
inline dev_t rdma_cm_device_number() { return makedev(10, 121); }

/// umadN or issmN.
struct MadNode {
  std::uint32_t index = 0;
  bool is_issm = false;
};

/// Linux has fixed numbers for the first 64 of each, and takes free majors for the rest.
inline dev_t mad_device_number(MadNode node) {
  if (node.index < 64) return makedev(231, node.index + (node.is_issm ? 64 : 0));
  return makedev(node.is_issm ? 234 : 235, node.index - 64);
}

/// The number that follows `prefix`.
inline std::optional<std::uint32_t> index_in(std::string_view node_name, std::string_view prefix) {
  if (!node_name.starts_with(prefix)) return std::nullopt;
  const char* end = node_name.data() + node_name.size();
  std::uint16_t index = 0;
  const auto parsed = std::from_chars(node_name.data() + prefix.size(), end, index);
  if (parsed.ec != std::errc{} || parsed.ptr != end) return std::nullopt;
  return index;
}

inline std::optional<std::uint32_t> uverbs_index_of(std::string_view node_name) {
  return index_in(node_name, uverbs_node_prefix);
}

inline std::optional<MadNode> mad_node_of(std::string_view node_name) {
  if (const auto index = index_in(node_name, umad_node_prefix)) return MadNode{*index, false};
  if (const auto index = index_in(node_name, issm_node_prefix)) return MadNode{*index, true};
  return std::nullopt;
}

inline std::optional<dev_t> device_number_of_node(std::string_view node_name) {
  if (node_name == rdma_cm_node) return rdma_cm_device_number();
  if (const auto index = uverbs_index_of(node_name)) return uverbs_device_number(*index);
  if (const auto node = mad_node_of(node_name)) return mad_device_number(*node);
  return std::nullopt;
}

}  // namespace softhca::control
