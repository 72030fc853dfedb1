// The names that verbs.h and errno.h give things, and numbers with units.
#include "fabric/faults/words.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/text.hpp"

namespace softhca::fabric {
namespace {

constexpr std::array<std::string_view, raw(Verb::poll_cq) + 1> verb_names{"any",
                                                                          "open_device",
                                                                          "alloc_pd",
                                                                          "open_xrcd",
                                                                          "reg_mr",
                                                                          "rereg_mr",
                                                                          "alloc_mw",
                                                                          "create_ah",
                                                                          "create_comp_channel",
                                                                          "create_cq",
                                                                          "resize_cq",
                                                                          "create_srq",
                                                                          "modify_srq",
                                                                          "create_qp",
                                                                          "open_qp",
                                                                          "modify_qp",
                                                                          "attach_mcast",
                                                                          "create_flow",
                                                                          "rdma_create_id",
                                                                          "rdma_set_option",
                                                                          "rdma_bind_addr",
                                                                          "rdma_resolve_addr",
                                                                          "rdma_resolve_route",
                                                                          "rdma_listen",
                                                                          "rdma_connect",
                                                                          "rdma_accept",
                                                                          "rdma_join_multicast",
                                                                          "query_device",
                                                                          "query_port",
                                                                          "query_srq",
                                                                          "query_qp",
                                                                          "devx",
                                                                          "dealloc_pd",
                                                                          "close_xrcd",
                                                                          "dereg_mr",
                                                                          "dealloc_mw",
                                                                          "destroy_cq",
                                                                          "destroy_srq",
                                                                          "destroy_qp",
                                                                          "detach_mcast",
                                                                          "destroy_flow",
                                                                          "rdma_reject",
                                                                          "rdma_disconnect",
                                                                          "post_send",
                                                                          "post_recv",
                                                                          "post_srq_recv",
                                                                          "poll_cq"};
static_assert(verb_names[raw(Verb::query_device)] == "query_device" &&
              verb_names.back() == "poll_cq");

constexpr std::array<std::string_view, 12> status_names{
    "LOC_LEN_ERR",    "LOC_QP_OP_ERR", "LOC_PROT_ERR",   "WR_FLUSH_ERR",
    "MW_BIND_ERR",    "BAD_RESP_ERR",  "LOC_ACCESS_ERR", "REM_INV_REQ_ERR",
    "REM_ACCESS_ERR", "REM_OP_ERR",    "RETRY_EXC_ERR",  "RNR_RETRY_EXC_ERR"};
constexpr std::array<Status, 12> statuses{
    Status::local_length_error,     Status::local_qp_operation_error,
    Status::local_protection_error, Status::flushed,
    Status::window_bind_error,      Status::bad_response,
    Status::local_access_error,     Status::remote_invalid_request,
    Status::remote_access_error,    Status::remote_operation_error,
    Status::retries_exceeded,       Status::rnr_retries_exceeded};

struct Unit {
  std::string_view name;
  double size;
};

constexpr std::array<Unit, 5> time_units{
    {{"ns", 1}, {"us", 1e3}, {"µs", 1e3}, {"ms", 1e6}, {"s", 1e9}}};
constexpr std::array<Unit, 5> rate_units{
    {{"", 1}, {"k", 1e3}, {"m", 1e6}, {"g", 1e9}, {"t", 1e12}}};
constexpr std::array<Unit, 1> percent{{{"%", FaultSpec::certain / 100.0}}};

/// A decimal number with a unit, in the smallest unit.
std::optional<std::uint64_t> parse_quantity(std::string_view text, std::span<const Unit> units,
                                            double least, double most) {
  // Read and rounded by hand, since the preload library must not need libm.
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
  const auto points = static_cast<std::size_t>(std::ranges::count(digits, '.'));
  if (points > 1 || points == digits.size()) return std::nullopt;
  double number = 0;
  double divisor = 1;
  for (std::size_t at = 0; at < digits.size(); ++at) {
    if (digits[at] != '.') number = 10 * number + (digits[at] - '0');
    if (at > digits.find('.')) divisor *= 10;
  }
  const auto unit =
      std::ranges::find(units, lowercase(trimmed(text.substr(digits.size()))), &Unit::name);
  if (unit == units.end()) return std::nullopt;
  number = number * unit->size / divisor;
  if (number >= least && number <= most) return (static_cast<std::uint64_t>(2 * number) + 1) / 2;
  return std::nullopt;
}

std::string_view without_prefix(std::string_view text, std::string_view prefix) {
  return lowercase(text).starts_with(prefix) ? text.substr(prefix.size()) : text;
}

}  // namespace

std::string_view name_of(Verb verb) { return verb_names[raw(verb)]; }

std::optional<std::size_t> find_word(std::string_view word,
                                     std::span<const std::string_view> choices) {
  const auto plain = [](std::string_view text) {
    std::string result = lowercase(text);
    std::ranges::replace(result, '_', '-');
    return result;
  };
  const auto found = std::ranges::find(choices, plain(word), plain);
  return found != choices.end() ? std::optional(found - choices.begin()) : std::nullopt;
}

Complaint unknown(std::string_view what, std::string_view word,
                  std::span<const std::string_view> choices) {
  const std::string hint = suggestion(word, choices);
  return {"unknown " + std::string(what) + " " + in_quotes(word) +
          (hint.empty() ? "; the" : hint + " The") + " choices are " + list_of(choices)};
}

Outcome<std::uint32_t> parse_percentage(std::string_view text) {
  if (const auto parts = parse_quantity(text, percent, 0, FaultSpec::certain)) {
    return static_cast<std::uint32_t>(*parts);
  }
  return complain(in_quotes(text) + " is no percentage from 0% to 100%, such as 2% or 0.1%");
}

Outcome<Duration> parse_time(std::string_view text, std::chrono::seconds most) {
  const auto limit = static_cast<double>(Duration(most).count());
  if (const auto nanoseconds = parse_quantity(text, time_units, 1, limit)) {
    return Duration(*nanoseconds);
  }
  return complain(in_quotes(text) + " is no time from 1ns to " + std::to_string(most.count()) +
                  "s; the units are ns, us, ms, s");
}

Outcome<std::uint64_t> parse_rate(std::string_view text) {
  if (text.ends_with("B/s") || text.ends_with("Bps") || text.ends_with("B")) {
    return complain(in_quotes(text) + " is in bytes; the units are bit, kbit, Mbit, Gbit");
  }
  const std::string plain = lowercase(text);
  for (const std::string_view bits_per_second :
       {"bit", "bits", "bit/s", "bits/s", "bps", "b/s", "b", "g"}) {
    if (!plain.ends_with(bits_per_second)) continue;
    // As in "100G".
    const std::size_t unit = bits_per_second == "g" ? 0 : bits_per_second.size();
    const auto bits = parse_quantity(text.substr(0, text.size() - unit), rate_units, 1e3, 1e12);
    if (bits) return *bits;
  }
  return complain(in_quotes(text) +
                  " is no rate from 1kbit to 1000Gbit; the units are bit, kbit, Mbit, Gbit");
}

Outcome<Verb> parse_verb(std::string_view text) {
  const std::string_view word = without_prefix(text, "ibv_");
  if (const auto index = find_word(word, verb_names)) return static_cast<Verb>(*index);
  return refuse(unknown("verb", word, verb_names));
}

Outcome<std::uint16_t> parse_errno(std::string_view text) {
  const std::string word = lowercase(text);
  if (word == "enotsup") return EOPNOTSUPP;
  for (std::uint16_t number = 1; number <= EHWPOISON; ++number) {
    const char* name = ::strerrorname_np(number);
    if (name != nullptr && (word == lowercase(name) || word == std::to_string(number))) {
      return number;
    }
  }
  return complain("unknown errno " + in_quotes(text) +
                  "; the choices are the names and numbers of errno.h, such as ENOMEM, EINVAL, "
                  "EAGAIN, EBUSY, EPERM, EIO");
}

Outcome<Status> parse_status(std::string_view text) {
  const std::string_view word = without_prefix(text, "ibv_wc_");
  if (const auto index = find_word(word, status_names)) return statuses[*index];
  return refuse(unknown("status", word, status_names));
}

}  // namespace softhca::fabric
