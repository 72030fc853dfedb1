#include "cli/shell_words.hpp"

#include <algorithm>
#include <cctype>

#include "base/complaint.hpp"

namespace softhca::cli {
namespace {

std::string with_backslashes(std::string_view text) {
  std::string escaped;
  for (const char c : text)
    escaped += c == '\'' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return escaped;
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("%+,-./:=@_").find(static_cast<char>(c)) != std::string::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  if (printable(word) == word) return quote_for_sh(word);
  return "$'" + printable(with_backslashes(word)) + "'";
}

}  // namespace

std::string quote_for_sh(std::string_view value) {
  std::string quoted = "'";
  for (const char c : value) quoted += c == '\'' ? std::string("'\\''") : std::string{c};
  return quoted + "'";
}

std::string quote_for_fish(std::string_view value) { return "'" + with_backslashes(value) + "'"; }

std::string shell_command(std::span<const std::string> words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + shell_word(word);
  return line;
}

}  // namespace softhca::cli
