// Any text as the spec of a fault.
// Sources: fabric/faults/grammar.cpp fabric/faults/words.cpp base/text.cpp base/complaint.cpp
#include "base/complaint.hpp"
#include "fabric/faults/spec.hpp"
#include "fuzz/fuzz.hpp"

namespace softhca {

void fuzz(ByteView input) {
  const std::string text(reinterpret_cast<const char*>(input.data()), input.size());
  const std::array<fabric::DeviceName, 2> devices{{{"mlx4_0", 2}, {"rxe0", 1}}};
  const auto spec = fabric::parse_fault(text, devices);
  if (!spec) {
    require(spec.error().position <= text.size(), "a mistake lies inside the text");
    const std::string words = describe(spec.error(), text);
    require(printable(words) == words, "a complaint cannot steer a terminal");
    return;
  }
  require(fabric::parse_fault(text, {}).has_value(), "it passes before the devices are known");
  std::string visible = text;
  std::erase_if(visible, [](char c) { return c == '\t' || c == '\r' || c == '\n'; });
  require(printable(visible) == visible, "a valid spec has no control character but white space");
  require(spec->chance <= fabric::FaultSpec::certain && spec->count != 0 &&
              spec->jitter <= spec->time && spec->after >= Duration{},
          "its numbers are in range");
  for (const fabric::Place place : {spec->place, spec->peer}) {
    require(place.adapter < std::ssize(devices) &&
                place.port <= (place.adapter < 0 ? 2 : devices[place.adapter].ports),
            "its ports exist");
  }
}

}  // namespace softhca
