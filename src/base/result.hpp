// Passing refusals on.
#pragma once

#include <cerrno>

#include "softhca/reason.hpp"

/// Returns from the enclosing function if `result` is a refusal.
#define SOFTHCA_TRY(result)                           \
  do {                                                \
    if (auto&& tried = (result); !tried) [[unlikely]] \
      return ::softhca::refuse(tried.error());        \
  } while (false)

/// Declares `name` as the value of `result`, or returns its refusal.
#define SOFTHCA_LET(name, result)                    \
  auto name##_result = (result);                     \
  if (!name##_result) [[unlikely]]                   \
    return ::softhca::refuse(name##_result.error()); \
  auto& name = *name##_result  // NOLINT(bugprone-macro-parentheses)

namespace softhca {

inline tl::unexpected<Reason> refuse_with_errno() { return refuse(reasons::SystemError{errno}); }

inline Result<> at_most(Quantity what, std::uint64_t asked, std::uint64_t limit) {
  if (asked > limit) return refuse(reasons::AboveLimit{what, asked, limit});
  return {};
}

}  // namespace softhca
