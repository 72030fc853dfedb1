#include "config/taps.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "config/hosts.hpp"
#include "fabric/faults/spec.hpp"
#include "model/catalog.hpp"

namespace softhca::config {
namespace {

Outcome<> check_faults(const Description& description) {
  if (description.faults.size() > fabric::max_faults) {
    return complain("a fabric has at most " + std::to_string(fabric::max_faults) + " faults");
  }
  std::vector<fabric::DeviceName> devices;
  const std::vector<AdapterSpec> adapters = adapters_of(description);
  for (const model::Function& function : model::functions_of(adapters)) {
    devices.push_back({function.name, static_cast<PortNumber>(function.adapter->ports.size())});
  }
  for (const std::string& text : description.faults) {
    const auto spec = fabric::parse_fault(text, devices);
    if (!spec) return complain(describe(spec.error(), text));
    if (needs_objects_at_once(*spec)) {
      return complain(describe(FaultError{text.size(),
                                          "a new fabric has no QP or CQ; add 'nth' to wait for a "
                                          "request, or 'after' for a time"},
                               text));
    }
  }
  return {};
}

Outcome<> check_capture_file(const std::string& path) {
  struct stat status {};
  const bool exists = ::stat(path.c_str(), &status) == 0;
  if (!exists && errno != ENOENT) return cannot("capture to", path);
  if (exists && !S_ISREG(status.st_mode)) {
    return complain("cannot capture to " + in_quotes(path) + ": it is no regular file");
  }
  const std::string folder = path.substr(0, path.rfind('/') + 1);
  if (::access(exists ? path.c_str() : folder.c_str(), W_OK) != 0)
    return cannot("capture to", path);
  return {};
}

}  // namespace

Outcome<> check_fault_grammar(std::string_view spec) {
  const auto parsed = fabric::parse_fault(spec, {});
  return parsed ? Outcome<>{} : complain(describe(parsed.error(), spec));
}

Outcome<> check_taps(const Description& description) {
  SOFTHCA_TRY(check_faults(description));
  return description.capture ? check_capture_file(*description.capture) : Outcome<>{};
}

}  // namespace softhca::config
