// The text of `--adapter`, in both directions.
#pragma once

#include <string>
#include <vector>

#include "base/complaint.hpp"

namespace softhca::config {

/// Complete specifications, as many as `count=` says.
Outcome<std::vector<AdapterSpec>> parse_adapters(std::string_view text);
/// The first of them.
Outcome<AdapterSpec> parse_adapter(std::string_view text);
/// As in "mlx4,ports=ib+eth".
std::string option_text(const AdapterSpec& adapter);

/// The steps of `parse_adapter`, for a file that has each part on a line of its own.
Outcome<AdapterSpec> adapter_of_model(std::string_view model);
Outcome<> set_adapter_key(AdapterSpec& adapter, std::string_view key, std::string_view value);
std::vector<std::string_view> adapter_keys();

/// The models' names, for help and errors.
std::string model_list();

}  // namespace softhca::config
