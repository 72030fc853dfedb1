#include "config/files.hpp"

#include <fcntl.h>

#include <climits>

namespace softhca::config {

Outcome<std::string> read_file(const std::string& path, std::size_t most_bytes) {
  const UniqueFd file = open_file(path.c_str(), O_RDONLY);
  if (!file) return cannot("read", path);
  std::string text;
  std::array<char, 16384> part{};
  while (text.size() <= most_bytes) {
    const ssize_t size = ::read(file.get(), part.data(), part.size());
    if (size == 0) return text;
    if (size > 0) text.append(part.data(), size);
    if (size < 0 && errno != EINTR) return cannot("read", path);
  }
  return complain(in_quotes(path) + " is too large; the limit is " +
                  std::to_string(most_bytes >> 20) + " MiB");
}

Outcome<> write_file(const std::string& path, std::string_view text) {
  const UniqueFd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (!file) return cannot("create", path);
  return write_all(file, path, text);
}

Outcome<> write_all(const UniqueFd& file, const std::string& path, std::string_view text) {
  while (!text.empty()) {
    const ssize_t size = ::write(file.get(), text.data(), text.size());
    if (size < 0) return cannot("write", path);
    text.remove_prefix(size);
  }
  return {};
}

Outcome<std::string> absolute_path(std::string_view path) {
  if (path.starts_with('/')) return std::string(path);
  std::array<char, PATH_MAX> directory{};
  if (::getcwd(directory.data(), directory.size()) == nullptr) return cannot("find", path);
  while (path.starts_with("./")) path.remove_prefix(2);
  return std::string(directory.data()).append(directory[1] != '\0' ? "/" : "").append(path);
}

}  // namespace softhca::config
