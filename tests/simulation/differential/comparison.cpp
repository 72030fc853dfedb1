// Compares traces, and writes the report of a difference.
#include "simulation/differential/comparison.hpp"

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "simulation/differential/describe.hpp"

namespace softhca::differential {
namespace {

using Lines = std::vector<std::string>;

Lines lines_of(const std::string& text) {
  Lines lines;
  std::istringstream in(text);
  for (std::string line; std::getline(in, line);) lines.push_back(line);
  return lines;
}

/// Of two lines that differ, one may be a fact that the other trace lacks. That is the one whose
/// kind the player writes first.
std::string first_differing_fact(const Lines& one, const Lines& other) {
  const auto [in_one, in_other] = std::ranges::mismatch(one, other);
  for (const char* fact : {"refusal", "completion", "event", "state", "memory"}) {
    if ((in_one != one.end() && in_one->starts_with(fact)) ||
        (in_other != other.end() && in_other->starts_with(fact))) {
      return fact;
    }
  }
  return "counters";
}

std::string gist_of(const Lines& lines, const Lines& other) {
  const auto own = std::ranges::find_if(
      lines, [&](const std::string& line) { return std::ranges::count(other, line) == 0; });
  if (own == lines.end()) return "nothing more";
  std::string gist = own->substr(0, own->find(','));
  std::erase_if(gist, [](char letter) { return letter >= '0' && letter <= '9'; });
  if (const std::size_t side = gist.find(" at "); side != std::string::npos) gist.erase(side, 5);
  return gist;
}

/// Marks those that `other` lacks.
void print_lines(std::ostream& out, const Lines& lines, const Lines& other) {
  for (const std::string& line : lines) {
    out << (std::ranges::count(other, line) == 0 ? "  ! " : "    ") << line << '\n';
  }
}

std::string command_for(std::uint64_t seed) {
  return "tools/test-differential --first-seed " + std::to_string(seed) + " --seeds 1";
}

}  // namespace

Comparison::Comparison(Model model, std::vector<Way> ways)
    : model_(std::move(model)), ways_(std::move(ways)) {
  for (const Way& way : ways_) networks_.push_back(way.build(model_));
}

std::vector<Difference> Comparison::run(std::uint64_t seed) {
  const Script script = make_script(model_, seed);
  const Trace expected = trace_of(script, 0);
  std::vector<Difference> differences;
  for (std::size_t way = 1; way < ways_.size(); ++way) {
    if (!networks_[way] || !networks_[way]->carries(script)) continue;
    const Trace seen = trace_of(script, way);
    if (seen != expected) differences.push_back(explain(script, ways_[way], expected, seen));
  }
  return differences;
}

Trace Comparison::trace_of(const Script& script, std::size_t way) {
  try {
    Trace trace =
        play(model_, script, ways_[way], *networks_[way], way == 0 ? &coverage_ : nullptr);
    // QP0 takes the link down when it goes.
    if (script.type == QpType::smi) networks_[way] = ways_[way].build(model_);
    return trace;
  } catch (const std::exception& error) {
    throw std::runtime_error(text_of(model_) + ", " + ways_[way].name + ", " + text_of(script) +
                             ": " + error.what() + "\nTo repeat it: " + command_for(script.seed));
  }
}

Difference Comparison::explain(const Script& script, const Way& way, const Trace& expected,
                               const Trace& seen) const {
  const auto step =
      static_cast<std::size_t>(std::ranges::mismatch(expected, seen).in1 - expected.begin());
  const Lines wanted = lines_of(expected[step]);
  const Lines got = lines_of(seen[step]);
  std::ostringstream out;
  out << "Seed " << script.seed << ", " << text_of(model_) << ": \"" << way.name
      << "\" differs from \"" << ways_[0].name << "\" at step " << step << ".\n"
      << text_of(script) << '\n';
  for (std::size_t index = 0; index <= step; ++index) {
    const bool skipped = std::holds_alternative<Connect>(script.steps[index]) &&
                         expected[index].empty() && index != step;
    if (!skipped) out << "  " << index << ". " << text_of(script.steps[index]) << '\n';
  }
  out << ways_[0].name << ":\n";
  print_lines(out, wanted, got);
  out << way.name << ":\n";
  print_lines(out, got, wanted);
  out << "To repeat it: " << command_for(script.seed);
  return {way.name, first_differing_fact(wanted, got),
          gist_of(wanted, got) + " / " + gist_of(got, wanted), out.str()};
}

}  // namespace softhca::differential
