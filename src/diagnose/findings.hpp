// A report of strict mode, from the text that its program sends to the one that people read.
#pragma once

#include <span>

#include "base/strict_checks.hpp"
#include "config/suppressions.hpp"
#include "diagnose/source_lines.hpp"
#include "diagnose/words.hpp"

namespace softhca::daemon {

struct Finding {
  Check check{};
  /// Otherwise it is a warning.
  bool fails = false;
  /// Where the program did what the headline says.
  std::vector<Frame> frames;
};

class FindingText {
 public:
  /// `text` is as control::FindingHeader describes it.
  FindingText(Check check, bool fails, std::string_view text, int pid, SourceLines& source_lines);

  /// Whether a rule names one of its frames. Leaks have nothing to do with each other, so there
  /// each backtrace needs a rule.
  [[nodiscard]] bool is_suppressed_by(std::span<const config::Suppression> rules) const;

  Finding finding;
  Explanation explanation;

 private:
  void add_backtrace(std::vector<Frame> frames);

  std::vector<std::vector<Frame>> backtraces_;
};

}  // namespace softhca::daemon
