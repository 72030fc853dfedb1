// `softhca list`: the fabrics that are running.
#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "abi/control/lifetime.hpp"
#include "cli/inspection.hpp"

namespace softhca::cli {
namespace {

using FabricRow = nlohmann::ordered_json;

/// Nothing if it has ended.
Outcome<std::optional<FabricRow>> row_of(const FabricDirectory& fabric) {
  SOFTHCA_LET(report, fetch_report(fabric, {.header = {.request = control::Request::status}}));
  if (!report) return std::nullopt;
  const FabricRow state = FabricRow::parse(report->contents);
  FabricRow row{{"name", fabric.name()},
                {"daemon_pid", report->daemon_pid},
                {"strict", ::access((fabric.path() + control::strict_file).c_str(), F_OK) == 0},
                {"adapters", FabricRow::array()},
                {"processes", FabricRow::array()}};
  for (const FabricRow& adapter : state.at("adapters")) row["adapters"].push_back(adapter["name"]);
  for (const FabricRow& process : state.at("processes")) {
    row["processes"].push_back({{"pid", process["pid"]}, {"name", process["name"]}});
  }
  return row;
}

std::string first_few(const FabricRow& items, auto text_of) {
  constexpr std::size_t most = 3;
  std::string text;
  for (std::size_t at = 0; at < std::min(items.size(), most); ++at) {
    text += (at == 0 ? "" : ",") + printable(text_of(items[at]));
  }
  if (items.size() > most) text += fmt::format(",+{}", items.size() - most);
  return text.empty() ? "-" : text;
}

std::string fabric_table(const FabricRow& rows) {
  if (rows.empty()) return "no fabric is running\n";
  std::size_t width = 6;
  for (const FabricRow& row : rows) width = std::max(width, row.value("name", "").size());
  const auto line = [&](const auto&... cells) {
    return fmt::format("{1:{0}}  {2:>7}  {3:6}  {4:23}  {5}\n", width, cells...);
  };
  std::string text = line("FABRIC", "DAEMON", "STRICT", "ADAPTERS", "PROGRAMS");
  for (const FabricRow& row : rows) {
    text += line(
        row.value("name", ""), row.value("daemon_pid", 0),
        row.value("strict", false) ? "yes" : "no",
        first_few(row["adapters"], [](const FabricRow& name) { return name.get<std::string>(); }),
        first_few(row["processes"], [](const FabricRow& one) { return one.value("name", ""); }));
  }
  return text;
}

}  // namespace

int list_fabrics(bool as_json) {
  namespace fs = std::filesystem;
  const auto any = FabricDirectory::named("default");
  if (!any) return fail(any.error());
  std::set<fs::path> directories;
  std::error_code error;
  for (const fs::path& entry : fs::directory_iterator(any->runtime(), error)) {
    if (fs::is_socket(entry / "socket", error)) directories.insert(entry);
  }
  int exit_status = 0;
  FabricRow rows = FabricRow::array();
  for (const fs::path& directory : directories) {
    const auto row = FabricDirectory::at(directory.native()).and_then(row_of);
    if (!row) exit_status = fail(row.error());
    if (row && *row) rows.push_back(**row);
  }
  const std::string text =
      as_json ? FabricRow{{"fabrics", rows}}.dump(2, ' ', true) + "\n" : fabric_table(rows);
  return std::max(exit_status, exit_status_of(print(text)));
}

}  // namespace softhca::cli
