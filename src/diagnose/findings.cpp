#include "diagnose/findings.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace softhca::daemon {
namespace {

constexpr std::size_t most_frames_read = 128;
constexpr std::size_t longest_function = 120;

Frame frame_in(std::string_view line) {
  std::vector<std::string_view> fields = split(line.substr(1), '\t');
  fields.resize(3);
  return {.function = std::string(fields[1]),
          .module = std::string(fields[2]),
          .address = parse_number("", fields[0], 0, UINT64_MAX).value_or(0)};
}

bool is_of_verbs_header(const Frame& frame) {
  return frame.file.empty() ? frame.function.starts_with("ibv_")
                            : frame.file.ends_with("infiniband/verbs.h");
}

std::string frame_text(const Frame& frame) {
  std::string function = frame.function.empty() ? "?" : frame.function;
  if (function.size() > longest_function) function = function.substr(0, longest_function) + "...";
  if (frame.line != 0) return say("{} ({}:{})", {function, frame.file, frame.line});
  return say("{} ({}+{})",
             {function, frame.module.substr(frame.module.rfind('/') + 1), hex(frame.address)});
}

}  // namespace

FindingText::FindingText(Check check, bool fails, std::string_view text, int pid,
                         SourceLines& source_lines)
    : finding{check, fails} {
  const std::vector<std::string_view> lines = split(text, '\n');
  explanation.headline = say("strict {} [{}]: {}", {fails ? "finding" : "warning",
                                                    check_names[raw(check)], lines.front()});
  std::vector<Frame> frames;
  for (std::size_t read = 0; const std::string_view line : std::span(lines).subspan(1)) {
    if (!line.starts_with('\t')) {
      add_backtrace(std::exchange(frames, {}));
      explanation.details.emplace_back(line);
    } else if (++read <= most_frames_read) {
      std::ranges::move(source_lines.resolve(pid, frame_in(line)), std::back_inserter(frames));
    }
  }
  add_backtrace(std::move(frames));
}

void FindingText::add_backtrace(std::vector<Frame> frames) {
  frames.erase(frames.begin(), std::ranges::find_if_not(frames, is_of_verbs_header));
  if (frames.empty()) return;
  const std::size_t most_shown = finding.check == Check::leaks ? 2 : 6;
  for (std::size_t at = 0; at < std::min(frames.size(), most_shown); ++at) {
    explanation.details.push_back(say("  #{} {}", {at, frame_text(frames[at])}));
  }
  if (backtraces_.empty()) finding.frames = frames;
  backtraces_.push_back(std::move(frames));
}

bool FindingText::is_suppressed_by(std::span<const config::Suppression> rules) const {
  const auto is_named = [&](const Frame& frame) {
    return std::ranges::any_of(rules, [&](const config::Suppression& rule) {
      return rule.is_for(check_names[raw(finding.check)]) &&
             (rule.names_function(frame.function) || rule.names_file(frame.module) ||
              rule.names_file(frame.file));
    });
  };
  const auto named = std::ranges::count_if(
      backtraces_, [&](const auto& frames) { return std::ranges::any_of(frames, is_named); });
  return named != 0 && (finding.check != Check::leaks || named == std::ssize(backtraces_));
}

}  // namespace softhca::daemon
