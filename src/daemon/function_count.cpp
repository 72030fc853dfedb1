#include "daemon/function_count.hpp"

#include <algorithm>
#include <charconv>

#include "abi/control/functions.hpp"
#include "abi/control/lifetime.hpp"
#include "base/result.hpp"

namespace softhca::daemon {
namespace {

/// As Linux reads it: 16 bits with C's prefixes for the base, and at most a newline after them.
Result<std::uint32_t> parse_function_count(std::string_view text) {
  text = text.substr(0, text.find('\0'));
  if (text.ends_with('\n')) text.remove_suffix(1);
  if (text.starts_with('+')) text.remove_prefix(1);
  int base = text.starts_with('0') ? 8 : 10;
  if (text.starts_with("0x") || text.starts_with("0X")) {
    base = 16;
    text.remove_prefix(2);
  }
  std::uint16_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count, base);
  if (error != std::errc{} || end != text.data() + text.size()) {
    return refuse(reasons::SystemError{EINVAL});
  }
  return count;
}

Outcome<adapter::Adapter*> adapter_named(engine::Core& core, std::string_view name) {
  const auto named = std::ranges::find(core.adapters(), name, &adapter::Adapter::name);
  if (named != core.adapters().end()) return &*named;
  return complain("there is no device " + in_quotes(name) + "; 'softhca status' lists them");
}

}  // namespace

Outcome<> map_pkey(engine::Core& core, std::string_view name, const control::PkeyMapping& mapping) {
  SOFTHCA_LET(named, adapter_named(core, name));
  if (named->physical_function == nullptr)
    return complain(named->name() + " is no virtual function");
  if (!named->present()) return complain(named->name() + " has been removed");
  const auto port = named->port(mapping.port);
  if (!port) return complain(named->name() + " has no port " + std::to_string(mapping.port));
  const bool hides = mapping.row == control::PkeyMapping::none;
  const Result<> mapped =
      (*port)->map_pkey(mapping.index, hides ? std::nullopt : std::optional(mapping.row));
  if (!mapped) return complain("cannot change " + named->name() + ": " + describe(mapped.error()));
  return {};
}

Outcome<adapter::Adapter*> check_function_count(engine::Core& core, std::string_view name,
                                                std::uint32_t count) {
  SOFTHCA_LET(named, adapter_named(core, name));
  if (named->physical_function != nullptr) {
    return complain(named->name() + " is a virtual function of " +
                    named->physical_function->name());
  }
  const adapter::Identity& identity = named->model().identity();
  if (identity.virtual_functions == 0) return complain(named->name() + " has no SR-IOV");
  const Result<> possible = named->check_virtual_functions(count);
  if (possible) return named;
  std::string text = "cannot change " + named->name() + ": " + describe(possible.error());
  if (possible.error().is<reasons::FunctionsEnabled>()) {
    text += "; run 'softhca vfs " + named->name() + " 0'";
  } else if (possible.error().is<reasons::TooManyFunctions>()) {
    text += "; start the fabric with --adapter " + std::string(identity.name) +
            ",totalvfs=" + std::to_string(count);
  }
  return complain(text);
}

StandInSockets::Answerer function_count_writer(std::function<Result<>(std::uint32_t)> set) {
  return [set = std::move(set), error = std::int32_t{0}](ByteView datagram) mutable {
    const std::string_view text = control::text_in(datagram);
    if (text == control::outcome_query)
      return std::vector<Bytes>{to_bytes(std::exchange(error, 0))};
    const Result<> done = parse_function_count(text).and_then(set);
    if (!done && error == 0) error = done.error().error_number();
    return std::vector<Bytes>();
  };
}

}  // namespace softhca::daemon
