// Building sentences out of typed values.
#pragma once

#include <concepts>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "diagnose/reasons/names.hpp"

namespace softhca::daemon {

using explain::operation_name;

using Lines = std::vector<std::string>;

struct Explanation {
  /// What failed.
  std::string headline;
  /// Why, and what to change.
  Lines details;
};

// NOLINTBEGIN(google-explicit-constructor)
/// A value as a person reads it: a QP as "QP 0x4a", a key in hexadecimal, a time with its unit.
class Word {
 public:
  Word(std::string_view words);
  Word(const char* words) : Word(std::string_view(words)) {}
  Word(const std::string& words) : Word(std::string_view(words)) {}
  Word(std::unsigned_integral auto number) : Word(false, number) {}
  Word(std::signed_integral auto number) : Word(number < 0, number < 0 ? 0ULL - number : number) {}
  Word(Qpn number);
  Word(Psn psn);
  Word(Lid lid) : Word(raw(lid)) {}
  Word(Access access);
  Word(const Gid& gid);
  Word(Duration time);
  template <class Named>
  requires requires(Named named) { explain::name_of(named); }
  Word(Named named) : Word(explain::name_of(named)) {}

  std::string text;

 private:
  Word(bool negative, std::uint64_t magnitude);
};
// NOLINTEND(google-explicit-constructor)

/// Puts the words in the places of `pattern` that have "{}".
std::string say(std::string_view pattern, std::initializer_list<Word> words);

/// As in "a, b and c"; a long list ends in "and 7 more".
std::string list_of(const Lines& items);
/// As in "EINVAL".
std::string error_name(int error);
/// As in "an RC QP".
std::string a_qp_of(QpType type);

void append(Lines& lines, const Lines& more);

}  // namespace softhca::daemon
