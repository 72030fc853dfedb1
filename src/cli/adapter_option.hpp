// The text of `--adapter`, in both directions.
#pragma once

#include <string>
#include <vector>

#include "base/complaint.hpp"

namespace softhca::cli {

/// Complete specifications; the default adapter if there are no options.
Outcome<std::vector<AdapterSpec>> parse_adapters(const std::vector<std::string>& options);

/// As in "mlx4,ports=ib+eth".
std::string option_text(const AdapterSpec& adapter);
/// All of them, with spaces between. Equal texts mean equal fabrics.
std::string option_text(const std::vector<AdapterSpec>& adapters);

/// The models' names, for help and errors.
std::string model_list();

}  // namespace softhca::cli
