// Failures of the command line and the daemon, which are about files and options and go straight
// to a person.
#pragma once

#include <string>
#include <string_view>

#include "base/result.hpp"

namespace softhca {

/// One line, without a full stop.
struct Complaint {
  std::string text;
};

template <class Value = void>
using Outcome = tl::expected<Value, Complaint>;

/// Lets SOFTHCA_TRY and SOFTHCA_LET pass complaints on.
inline tl::unexpected<Complaint> refuse(Complaint complaint) {
  return tl::unexpected(std::move(complaint));
}

inline tl::unexpected<Complaint> complain(std::string text) {
  return refuse(Complaint{std::move(text)});
}

/// "cannot ACTION 'PATH': " and the text of `error`.
tl::unexpected<Complaint> cannot(const char* action, std::string_view path, int error = errno);

/// Somebody else's text, with all that could steer a terminal or is not UTF-8 written as \xNN.
std::string printable(std::string_view text);
/// The same, without the middle if it is longer than a line.
std::string excerpt(std::string_view text);
/// An excerpt between single quotes.
std::string in_quotes(std::string_view text);

}  // namespace softhca
