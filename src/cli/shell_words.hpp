// Words as a shell has to be given them.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace softhca::cli {

std::string quote_for_sh(std::string_view value);
std::string quote_for_fish(std::string_view value);
/// One line that is safe to print, and quoted only where that is needed. Control characters need
/// bash's $'...'.
std::string shell_command(std::span<const std::string> words);

}  // namespace softhca::cli
