// Any bytes as a configuration file. A complaint is one clean line that starts with the place, and
// what is accepted means the same after its way to the daemon.
// Sources: the daemon
#include "config/file.hpp"
#include "fuzz/fuzz.hpp"

namespace softhca {

void fuzz(ByteView input) {
  const std::string_view text(reinterpret_cast<const char*>(input.data()), input.size());
  const auto wanted = config::parse_file(text, "f");
  if (!wanted) {
    const std::string& complaint = wanted.error().text;
    require(printable(complaint) == complaint, "a complaint is fit for a terminal");
    require(complaint.starts_with("f:") && complaint[2] >= '1' && complaint[2] <= '9',
            "a complaint names the file and the line");
    return;
  }
  config::Description again;
  for (const config::Option& option : config::options()) {
    for (const std::string& value : option.show(wanted->description)) {
      require(option.set(again, value).has_value(), "an option takes what it shows");
    }
  }
  require(again == wanted->description, "a description survives being saved");
}

}  // namespace softhca
