#include "config/suppressions.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "base/text.hpp"
#include "config/files.hpp"
#include "config/strict_option.hpp"

namespace softhca::config {
namespace {

bool fits(const std::string& pattern, const std::string& text) {
  return !text.empty() && ::fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
}

Outcome<Suppression> parse_suppression(std::string_view line) {
  const std::size_t colon = line.find(':');
  const std::string_view pattern = colon != line.npos ? trimmed(line.substr(colon + 1)) : "";
  if (pattern.empty() || printable(line) != line) {
    return complain(in_quotes(line) +
                    " is not CHECK:PATTERN, as in send-buffer:libucp or rnr:my_function");
  }
  const std::string_view name = trimmed(line.substr(0, colon));
  if (name == "*") return Suppression{"*", std::string(pattern)};
  SOFTHCA_LET(check, parse_check(name));
  return Suppression{std::string(check_names[raw(check)]), std::string(pattern)};
}

}  // namespace

bool Suppression::names_function(const std::string& function) const {
  return fits(pattern, function) || fits(pattern + "[(<]*", function);
}

bool Suppression::names_file(const std::string& path) const {
  // So that a '*' never makes a folder's name count for all that lies in it.
  if (pattern.find('/') == pattern.npos) {
    const std::string name = path.substr(path.rfind('/') + 1);
    return fits(pattern, name) || fits(pattern + ".*", name);
  }
  return fits(pattern, path) || fits("*/" + pattern, path);
}

Outcome<std::vector<Suppression>> read_suppressions(const std::string& path) {
  SOFTHCA_LET(file, read_file(path, max_suppressions_size));
  std::string_view text = file;
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return complain(printable(path) + ":1: the file is in UTF-16; save it as UTF-8");
  }
  if (constexpr std::string_view mark = "\xef\xbb\xbf"; text.starts_with(mark)) {
    text.remove_prefix(mark.size());
  }
  const char line_end = text.find('\n') != text.npos ? '\n' : '\r';
  std::vector<Suppression> rules;
  for (std::size_t number = 1; const std::string_view whole : split(text, line_end)) {
    std::string line(trimmed(whole.substr(0, whole.find('#'))));
    std::ranges::replace(line, '\t', ' ');
    if (!line.empty()) {
      const auto rule = parse_suppression(line);
      if (!rule) {
        return complain(printable(path) + ":" + std::to_string(number) + ": " + rule.error().text);
      }
      rules.push_back(*rule);
    }
    ++number;
  }
  return rules;
}

}  // namespace softhca::config
