// `softhca top`: the rates of a fabric's ports and QPs, from the difference of two samples.
#include <fmt/format.h>
#include <algorithm>
#include <cstdio>
#include <map>

#include "base/packing.hpp"
#include "base/text.hpp"
#include "cli/inspection.hpp"
#include "cli/screen.hpp"

namespace softhca::cli {
namespace {

using control::TrafficRow;

struct Sample {
  Instant when;
  /// 0 if the fabric is not running.
  int daemon_pid = 0;
  std::vector<TrafficRow> rows;
};

struct Rates {
  const TrafficRow* row;
  double sent_bytes, received_bytes, sent_packets, received_packets;
  bool new_errors, new_retries;
};

Outcome<Sample> take_sample(const FabricDirectory& fabric) {
  SOFTHCA_LET(report, inspect(fabric, {control::Inspection::Subject::traffic}));
  Sample sample{monotonic_now()};
  if (!report) return sample;
  sample.daemon_pid = report->daemon_pid;
  sample.rows = load_all<TrafficRow>(std::as_bytes(std::span(report->contents)));
  return sample;
}

std::vector<Rates> rates_between(const Sample& before, const Sample& now) {
  const auto key_of = [](const TrafficRow& row) {
    return std::tuple(row.device, row.qp, row.qp == 0 ? row.port : 0);
  };
  std::map<decltype(key_of({})), const TrafficRow*> earlier;
  if (before.daemon_pid == now.daemon_pid) {
    for (const TrafficRow& row : before.rows) earlier.emplace(key_of(row), &row);
  }
  const double seconds = std::chrono::duration<double>(now.when - before.when).count();
  std::vector<Rates> rates;
  for (const TrafficRow& row : now.rows) {
    const auto found = earlier.find(key_of(row));
    const TrafficRow old = found != earlier.end() ? *found->second : TrafficRow{};
    const auto rate = [&](std::uint64_t TrafficRow::*total) {
      return static_cast<double>(row.*total - std::min(old.*total, row.*total)) / seconds;
    };
    rates.push_back({&row, rate(&TrafficRow::sent_bytes), rate(&TrafficRow::received_bytes),
                     rate(&TrafficRow::sent_packets), rate(&TrafficRow::received_packets),
                     row.errors > old.errors, row.retries > old.retries});
  }
  return rates;
}

/// At most four characters, in powers of 1000.
std::string scaled(double value) {
  std::string_view units = " kMGTPE";
  for (; value >= 999.5 && units.size() > 1; units.remove_prefix(1)) value /= 1000;
  if (units.front() == ' ') return fmt::format("{:.0f}", value);
  return fmt::format("{:.{}f}{}", value, value < 9.95 ? 1 : 0, units.front());
}

/// Each character takes one column, and none steers the terminal.
std::string ascii(std::span<const char> field) {
  std::string text(field_text(field));
  std::ranges::replace_if(
      text, [](char character) { return character < ' ' || character > '~'; }, '?');
  return text;
}

struct Column {
  const char* title;
  /// Negative: to the left.
  int width;
};

constexpr std::array<Column, 9> port_columns{{{"PORT", -12},
                                              {"LINK", -4},
                                              {"STATE", -7},
                                              {"TX B/s", 8},
                                              {"RX B/s", 8},
                                              {"TX PKT/s", 9},
                                              {"RX PKT/s", 9},
                                              {"ERRORS", 7},
                                              {"RETRIES", 8}}};
constexpr std::array<Column, 11> qp_columns{{{"QP", -8},
                                             {"PORT", -9},
                                             {"PID", 7},
                                             {"PROGRAM", -11},
                                             {"TYPE", -4},
                                             {"STATE", -5},
                                             {"TX B/s", 6},
                                             {"RX B/s", 6},
                                             {"PKT/s", 5},
                                             {"ERR", 4},
                                             {"RETRY", 5}}};

/// `host_width` is the room that the names of hosts need in front of a port's.
std::string line_of(std::span<const Column> columns, std::size_t host_width,
                    const std::vector<std::string>& cells) {
  std::string line;
  for (std::size_t at = 0; at < columns.size(); ++at) {
    const auto width = static_cast<std::size_t>(std::abs(columns[at].width)) +
                       (columns[at].title == std::string_view("PORT") ? host_width : 0);
    const std::string cell = (cells.empty() ? columns[at].title : cells[at]).substr(0, width);
    const std::string padding(width - cell.size(), ' ');
    line += (at == 0 ? "" : " ") + (columns[at].width < 0 ? cell + padding : padding + cell);
  }
  return line;
}

Screen::Line line_of(const Rates& rates, std::size_t host_width) {
  const TrafficRow& row = *rates.row;
  const std::string port =
      ascii(row.device) + (row.port != 0 ? ":" + std::to_string(row.port) : "");
  const std::string state = ascii(row.state);
  const std::string errors = scaled(static_cast<double>(row.errors));
  const std::string retries = scaled(static_cast<double>(row.retries));
  const bool broken = state == "ERR" || state == "SQE" || state == "down" || rates.new_errors;
  const auto style = broken              ? Screen::Style::bad
                     : rates.new_retries ? Screen::Style::warning
                                         : Screen::Style::plain;
  if (row.qp == 0) {
    return {line_of(port_columns, host_width,
                    {port, ascii(row.kind), state, scaled(rates.sent_bytes),
                     scaled(rates.received_bytes), scaled(rates.sent_packets),
                     scaled(rates.received_packets), errors, retries}),
            style};
  }
  return {line_of(qp_columns, host_width,
                  {fmt::format("{:#x}", row.qp), port, std::to_string(row.pid), ascii(row.process),
                   ascii(row.kind), state, scaled(rates.sent_bytes), scaled(rates.received_bytes),
                   scaled(rates.sent_packets + rates.received_packets), errors, retries}),
          style};
}

/// The busiest and the troubled come first, since not all may fit.
void add_table(std::vector<Screen::Line>& lines, std::span<const Column> columns,
               std::span<Rates> rows, std::size_t room) {
  const auto rank = [](const Rates& rates) {
    return std::tuple(!rates.new_errors, -rates.sent_bytes - rates.received_bytes,
                      rates.row->errors == 0, rates.row->device, rates.row->qp);
  };
  const bool fits = rows.size() <= room;
  if (!fits || columns.data() == qp_columns.data()) std::ranges::stable_sort(rows, {}, rank);
  const std::size_t shown = fits ? rows.size() : std::max<std::size_t>(room, 1) - 1;
  std::size_t host_width = 0;
  for (const Rates& rates : rows)
    host_width = std::max(host_width, ascii(rates.row->device).find('/') + 1);
  lines.push_back({});
  lines.push_back({line_of(columns, host_width, {}), Screen::Style::heading});
  for (const Rates& rates : rows.first(shown)) lines.push_back(line_of(rates, host_width));
  if (!fits) lines.push_back({"and " + std::to_string(rows.size() - shown) + " more"});
}

std::vector<Screen::Line> frame_of(const FabricDirectory& fabric, const Sample& before,
                                   const Sample& now, std::size_t height) {
  if (now.daemon_pid == 0) return {{mention(fabric) + " is not running"}};
  std::vector<Rates> rates = rates_between(before, now);
  const auto is_port = [](const Rates& each) { return each.row->qp == 0; };
  const std::span qps(std::stable_partition(rates.begin(), rates.end(), is_port), rates.end());
  const std::span ports(rates.data(), rates.size() - qps.size());
  std::vector<Screen::Line> lines{{"fabric '" + fabric.name().substr(0, 32) + "': " +
                                   count_of(qps.size(), "QP") + "; errors and retries are totals"}};
  constexpr std::size_t headings = 5;
  const std::size_t room = std::max(height, headings + 2) - headings;
  add_table(lines, port_columns, ports, room - std::min(qps.size(), room / 2));
  add_table(lines, qp_columns, qps, room + headings - 2 - lines.size());
  return lines;
}

Outcome<> watch(const FabricDirectory& fabric, Duration interval, std::uint64_t frames) {
  Screen screen(frames == 0);
  if (frames == 0 && !screen.is_live()) frames = 1;
  SOFTHCA_LET(before, take_sample(fabric));
  // The first frame comes quickly.
  Duration pause =
      screen.is_live() ? std::min<Duration>(interval, std::chrono::milliseconds(200)) : interval;
  for (std::uint64_t frame = 0; (frames == 0 || frame < frames) && screen.wait(pause); ++frame) {
    SOFTHCA_LET(now, take_sample(fabric));
    SOFTHCA_TRY(screen.show(frame_of(fabric, before, now, screen.height())));
    before = std::move(now);
    pause = interval;
  }
  return {};
}

}  // namespace

int top(const FabricDirectory& fabric, double interval_seconds, std::uint64_t frames) {
  const auto interval = std::chrono::duration<double>(interval_seconds);
  return exit_status_of(watch(fabric, std::chrono::duration_cast<Duration>(interval), frames));
}

}  // namespace softhca::cli
