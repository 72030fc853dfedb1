#include "preload/strict/reporter.hpp"

#include "fabric/tap_state.hpp"
#include "preload/explanations.hpp"

namespace softhca::preload::strict {

void Reporter::note(Check check) {
  const adapter::Site& site = session_.engine().site();
  fabric::tap_state_of(site.fabric).tally_of(site.locker.self).note(check);
}

void Reporter::publish(Severity severity, Check check, std::string_view text) const {
  const control::FindingHeader header{raw(check), severity == Severity::finding};
  text = text.substr(0, control::max_body_size - sizeof(control::ExplainHeader) - sizeof header);
  explanations::ask(session_, explanations::Topic::finding, bytes_in(header),
                    std::as_bytes(std::span(text)));
}

}  // namespace softhca::preload::strict
