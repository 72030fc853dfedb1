// JSON as all of softhca's reports write it.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <type_traits>

namespace softhca {

using Json = nlohmann::ordered_json;

/// In ASCII, and on one line without an `indent`. Bytes that are not UTF-8, as a process's name may
/// have, are replaced.
inline std::string json_text(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', true, Json::error_handler_t::replace);
}

/// Null in place of 0 or an empty text.
Json or_null(const auto& value) {
  return value != std::decay_t<decltype(value)>{} ? Json(value) : Json();
}

}  // namespace softhca
