// Findings, which are bugs and fail the run, and warnings, which do not.
#pragma once

#include <set>

#include "preload/session.hpp"
#include "preload/strict/call_site.hpp"

namespace softhca::preload::strict {

enum class Severity : std::uint8_t { warning, finding };

class Reporter {
 public:
  explicit Reporter(Session& session) : session_(session) {}

  /// The check has changed what the program sees, and has nothing to report.
  void note(Check check);

  /// Only the first of its kind from each place in the program is put into words: `compose` gives a
  /// headline and its details, one a line.
  template <class Compose>
  void report(Severity severity, Check check, const CallSite& site, Compose compose) {
    if (made_.emplace(severity, check, site).second) publish(severity, check, compose());
  }
  template <class Compose>
  void finding(Check check, const CallSite& site, Compose compose) {
    report(Severity::finding, check, site, compose);
  }

 private:
  void publish(Severity severity, Check check, std::string_view text) const;

  Session& session_;
  std::set<std::tuple<Severity, Check, CallSite>> made_;
};

}  // namespace softhca::preload::strict
