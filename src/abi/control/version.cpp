#include "abi/control/version.hpp"

#include <fcntl.h>

#include <algorithm>

#include "base/system.hpp"

namespace softhca::control {

std::string version_of_fabric(const std::string& directory) {
  constexpr std::size_t longest = 80;
  std::string text(longest, '\0');
  const UniqueFd file = open_file((directory + version_file).c_str(), O_RDONLY | O_NONBLOCK);
  ::syscall(SYS_read, file.get(), text.data(), text.size());
  text.erase(std::ranges::find_if(text, [](char c) { return c < ' ' || c > '~'; }), text.end());
  return text;
}

}  // namespace softhca::control
