// Any bytes as a configuration file. A complaint is one clean line that starts with the place, and
// what is accepted means the same after its way to the daemon.
// Sources: config/*.cpp base/*.cpp explain/describe.cpp explain/names.cpp
// Sources: fabric/faults/grammar.cpp fabric/faults/words.cpp
#include "config/file.hpp"
#include "fuzz/fuzz.hpp"
#include "model/catalog.hpp"

// A catalog of one model, since the real one would bring all the adapters into the build.
namespace softhca::model {

std::vector<std::string_view> names() { return {"mlx4"}; }

Result<adapter::ModelId> find(std::string_view name) {
  if (name != "mlx4") return refuse(reasons::InvalidValue{Quantity::model, 0});
  return adapter::ModelId{};
}

Result<AdapterSpec> complete(const AdapterSpec& spec) {
  SOFTHCA_TRY(at_most(Quantity::port, spec.ports.size(), 2));
  AdapterSpec whole = spec;
  if (whole.ports.empty()) whole.ports = {LinkLayer::infiniband, LinkLayer::ethernet};
  return whole;
}

std::vector<Function> functions_of(const std::vector<AdapterSpec>& adapters) {
  std::vector<Function> functions;
  for (const AdapterSpec& adapter : adapters) {
    for (std::uint8_t number = 0; number < adapter.functions(); ++number) {
      functions.push_back({&adapter, "mlx4_" + std::to_string(functions.size()), number});
    }
  }
  return functions;
}

}  // namespace softhca::model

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
