// The adapter models that exist.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "softhca/reason.hpp"

namespace softhca::adapter {
class Device;
enum class ModelId : std::uint8_t;
}  // namespace softhca::adapter

namespace softhca::model {

inline constexpr std::size_t max_adapters = 256;

/// The providers that programs link for their direct verbs.
inline constexpr std::array<std::string_view, 3> provider_libraries{"libmlx4", "libmlx5", "libefa"};

/// The first is the default.
std::vector<std::string_view> names();

/// `spec` with the model's own spelling and its default ports filled in, or why it cannot be built.
Result<AdapterSpec> complete(const AdapterSpec& spec);

/// One of a fabric's devices.
struct Function {
  const AdapterSpec* adapter = nullptr;
  /// As Linux would name it, after "HOST/" if it has a host.
  std::string name;
  /// 0 for the physical function, which its virtual ones follow.
  std::uint8_t number = 0;
  /// Counted from 0.
  std::uint8_t host = 0;
};

/// In the order of their indexes. Adapters of unknown models have no name.
std::vector<Function> functions_of(const std::vector<AdapterSpec>& adapters);

Result<adapter::ModelId> find(std::string_view name);
const adapter::Device& get(adapter::ModelId id);

}  // namespace softhca::model
