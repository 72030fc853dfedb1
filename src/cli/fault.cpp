// `softhca fault add`, `list` and `clear`.
#include <fmt/format.h>

#include "abi/control/faults.hpp"
#include "base/packing.hpp"
#include "base/text.hpp"
#include "cli/inspection.hpp"
#include "config/taps.hpp"
#include "diagnose/json.hpp"

namespace softhca::cli {
namespace {

using control::FaultRow;
using Action = control::FaultRequest::Action;

struct Listing {
  std::uint64_t seed = 0;
  std::vector<FaultRow> rows;
};

constexpr std::size_t most_ids = 1024;

Outcome<Listing> ask_about_faults(const FabricDirectory& fabric, Action action,
                                  ByteView rest = {}) {
  auto message = request_of(control::Request::fault, control::FaultRequest{action});
  append_bytes(message.body, rest);
  SOFTHCA_LET(answer, ask_if_running(fabric, message));
  if (!answer) {
    return complain(
        mention(fabric) + " is not running" +
        (action == Action::add ? "; 'softhca run --fault' starts one with a fault" : ""));
  }
  const ByteView body = answer->reply.body;
  return Listing{load_prefix<control::FaultListing>(body).seed,
                 load_all<FaultRow>(bytes_after<control::FaultListing>(body))};
}

std::string table_of(const Listing& listing) {
  std::string text = fmt::format("seed {}\n", listing.seed);
  if (listing.rows.empty()) return text + "no faults\n";
  text += "   ID     MATCHED      STRUCK  SPEC\n";
  for (const FaultRow& row : listing.rows) {
    text += fmt::format("{:5} {:11} {:11}  {}\n", row.id, row.matched, row.struck,
                        printable(row.spec.data()));
  }
  return text;
}

std::string json_of(const Listing& listing) {
  Json faults = Json::array();
  for (const FaultRow& row : listing.rows) {
    faults.push_back({{"id", row.id},
                      {"spec", row.spec.data()},
                      {"matched", row.matched},
                      {"struck", row.struck}});
  }
  return json_text({{"seed", listing.seed}, {"faults", faults}}) + "\n";
}

}  // namespace

int add_fault(const FabricDirectory& fabric, const std::string& spec) {
  if (const Outcome<> checked = config::check_fault_grammar(spec); !checked) {
    return fail(checked.error(), exit_usage);
  }
  const auto listing = ask_about_faults(fabric, Action::add, std::as_bytes(std::span(spec)));
  if (!listing)
    return fail(listing.error(),
                listing.error().text.starts_with("bad fault") ? exit_usage : exit_failure);
  const FaultRow& added = listing->rows.at(0);
  if (added.on_data_path != 0) {
    warn("this fault reaches a program only once it creates another CQ");
  }
  return exit_status_of(print(std::to_string(added.id) + "\n"));
}

int list_faults(const FabricDirectory& fabric, bool json) {
  const auto listing = ask_about_faults(fabric, Action::list);
  if (!listing) return fail(listing.error());
  return exit_status_of(print(json ? json_of(*listing) : table_of(*listing)));
}

int clear_faults(const FabricDirectory& fabric, const std::vector<std::string>& words) {
  if (words.size() > most_ids) return fail({"too many ids; without any it clears all"}, exit_usage);
  std::vector<std::uint32_t> ids;
  for (const std::string& word : words) {
    const auto id = parse_number("a fault's id", word, 1, UINT32_MAX);
    if (!id) return fail(id.error(), exit_usage);
    ids.push_back(static_cast<std::uint32_t>(*id));
  }
  const auto listing = ask_about_faults(fabric, Action::clear, std::as_bytes(std::span(ids)));
  return listing ? 0 : fail(listing.error());
}

}  // namespace softhca::cli
