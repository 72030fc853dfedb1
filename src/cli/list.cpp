// `softhca list`: the fabrics that are running.
#include <fmt/format.h>

#include <filesystem>

#include "abi/control/lifetime.hpp"
#include "base/directory.hpp"
#include "cli/inspection.hpp"

namespace softhca::cli {
namespace {

/// Nothing if it has ended.
Outcome<std::optional<Json>> row_of(const FabricDirectory& fabric) {
  SOFTHCA_LET(state, fetch_status(fabric));
  if (state["running"] == false) return std::nullopt;
  Json row{{"name", fabric.name()},
           {"daemon_pid", state["daemon_pid"]},
           {"strict", ::access((fabric.path() + control::strict_file).c_str(), F_OK) == 0},
           {"adapters", Json::array()},
           {"processes", Json::array()}};
  for (const Json& adapter : state.at("adapters")) row["adapters"].push_back(adapter["name"]);
  for (const Json& process : state.at("processes")) {
    row["processes"].push_back({{"pid", process["pid"]}, {"name", process["name"]}});
  }
  return row;
}

std::string first_few(const Json& items, auto text_of) {
  constexpr std::size_t most = 3;
  std::string text;
  for (std::size_t at = 0; at < std::min(items.size(), most); ++at) {
    text += (at == 0 ? "" : ",") + printable(text_of(items[at]));
  }
  if (items.size() > most) text += fmt::format(",+{}", items.size() - most);
  return text.empty() ? "-" : text;
}

std::string fabric_table(const Json& rows) {
  if (rows.empty()) return "no fabric is running\n";
  std::size_t width = 6;
  for (const Json& row : rows) width = std::max(width, row.value("name", "").size());
  const auto line = [&](const auto&... cells) {
    return fmt::format("{1:{0}}  {2:>7}  {3:6}  {4:23}  {5}\n", width, cells...);
  };
  std::string text = line("FABRIC", "DAEMON", "STRICT", "ADAPTERS", "PROGRAMS");
  for (const Json& row : rows) {
    text +=
        line(row.value("name", ""), row.value("daemon_pid", 0),
             row.value("strict", false) ? "yes" : "no",
             first_few(row["adapters"], [](const Json& name) { return name.get<std::string>(); }),
             first_few(row["processes"], [](const Json& one) { return one.value("name", ""); }));
  }
  return text;
}

}  // namespace

int list_fabrics(bool as_json) {
  namespace fs = std::filesystem;
  const auto any = FabricDirectory::named("default");
  if (!any) return fail(any.error());
  std::vector<fs::path> directories = entries_of(any->runtime());
  std::ranges::sort(directories);
  int exit_status = 0;
  Json rows = Json::array();
  for (const fs::path& directory : directories) {
    if (std::error_code error; !fs::is_socket(directory / "socket", error)) continue;
    const auto row = FabricDirectory::at(directory.native()).and_then(row_of);
    if (!row) exit_status = fail(row.error());
    if (row && *row) rows.push_back(**row);
  }
  const std::string text = as_json ? json_text({{"fabrics", rows}}, 2) + "\n" : fabric_table(rows);
  return std::max(exit_status, exit_status_of(print(text)));
}

}  // namespace softhca::cli
