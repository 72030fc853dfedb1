#include "diagnose/words.hpp"

namespace softhca::daemon {

Word::Word(std::string_view words) : text(words) {}
Word::Word(bool negative, std::uint64_t magnitude)
    : text((negative ? "-" : "") + std::to_string(magnitude)) {}
Word::Word(Qpn number) : text("QP " + hex(raw(number))) {}
Word::Word(Psn psn) : text(hex(psn.value())) {}
Word::Word(Access access) : text(explain::names_in(access)) {}
Word::Word(const Gid& gid) : text(explain::text_of(gid)) {}

Word::Word(Duration time) {
  const std::int64_t microseconds = std::max<std::int64_t>(time.count() / 1000, 0);
  if (microseconds < 1000) {
    text = say("{} us", {microseconds});
  } else if (microseconds < 1'000'000) {
    text = say("{} ms", {microseconds / 1000});
  } else {
    text = say("{}.{} s", {microseconds / 1'000'000, microseconds / 100'000 % 10});
  }
}

std::string say(std::string_view pattern, std::initializer_list<Word> words) {
  std::string text;
  for (const Word& word : words) {
    const std::size_t place = pattern.find("{}");
    if (place == std::string_view::npos) break;
    text.append(pattern.substr(0, place)).append(word.text);
    pattern.remove_prefix(place + 2);
  }
  return text.append(pattern);
}

std::string list_of(const Lines& items) {
  constexpr std::size_t most_named = 4;
  const std::size_t named = items.size() > most_named + 1 ? most_named : items.size();
  std::string text;
  for (std::size_t at = 0; at < named; ++at) {
    text += (at == 0 ? "" : at + 1 == items.size() ? " and " : ", ") + items[at];
  }
  return named == items.size() ? text : say("{} and {} more", {text, items.size() - named});
}

std::string error_name(int error) {
  const char* name = ::strerrorname_np(error);
  return name != nullptr ? name : say("error {}", {error});
}

std::string a_qp_of(QpType type) {
  // By how the name is spoken.
  const bool vowel =
      std::string_view("RSX").find(explain::name_of(type)[0]) != std::string_view::npos;
  return say("{} {} QP", {vowel ? "an" : "a", type});
}

void append(Lines& lines, const Lines& more) {
  lines.insert(lines.end(), more.begin(), more.end());
}

}  // namespace softhca::daemon
