#include "cli/report.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>

#include "base/strict_checks.hpp"
#include "cli/shell_words.hpp"
#include "cli/supervise.hpp"

namespace softhca::cli {
namespace {

Record with_fields(const std::vector<Record>& records, std::initializer_list<const char*> names) {
  Record list = Record::array();
  for (const Record& record : records) {
    Record& chosen = list.emplace_back();
    for (const char* name : names) chosen[name] = record.value(name, Record());
  }
  return list;
}

Record messages_json(const std::vector<Record>& messages) {
  return with_fields(messages, {"check", "seed", "time", "host", "process", "pid", "qp", "headline",
                                "details", "frames"});
}

Record summary_of(const RunRecords& records) {
  const auto zeros = [](std::initializer_list<const char*> names) {
    Record group;
    for (const char* name : names) group[name] = 0U;
    return group;
  };
  Record summary{{"findings", records.findings.size()},
                 {"warnings", records.warnings.size()},
                 {"explanations", records.explanations.size()},
                 {"suppressed", 0U},
                 {"operations", zeros({"sends", "writes", "reads", "atomics", "other_requests",
                                       "receives", "completions", "failed_completions"})},
                 {"bytes", zeros({"sent", "written", "read", "received"})},
                 {"traffic", zeros({"sent_packets", "sent_bytes", "received_packets",
                                    "received_bytes", "retries"})}};
  const auto add = [](Record& total, const Record& from, const std::string& name) {
    total = total.get<std::uint64_t>() + from.value(name, std::uint64_t{0});
  };
  for (const Record& process : records.processes) {
    add(summary["suppressed"], process, "suppressed");
    for (const char* group : {"operations", "bytes", "traffic"}) {
      for (const auto& [name, total] : summary[group].items()) add(total, process.at(group), name);
    }
  }
  return summary;
}

/// For text and for attributes. XML has no way to write control characters, or U+FFFE and U+FFFF.
std::string xml_text(std::string_view text) {
  const std::string plain = printable(text);
  std::string escaped;
  for (std::string_view rest = plain; !rest.empty(); rest.remove_prefix(1)) {
    if (rest.starts_with("\xef\xbf\xbe") || rest.starts_with("\xef\xbf\xbf")) {
      escaped += '?';
      rest.remove_prefix(2);
    } else if (std::string_view("<>&\"").find(rest[0]) != rest.npos) {
      escaped += fmt::format("&#{};", static_cast<int>(rest[0]));
    } else {
      escaped += rest[0];
    }
  }
  return escaped;
}

std::string message_xml(const Record& message) {
  std::string text = xml_text(fmt::format("{}[{}] on {}: {}", message.value("process", ""),
                                          message.value("pid", 0), message.value("host", ""),
                                          message.value("headline", ""))) +
                     "\n";
  for (const Record& line : message.at("details")) {
    text += "  " + xml_text(line.get<std::string>()) + "\n";
  }
  return text;
}

std::string property_xml(std::string_view name, const Record& value) {
  if (value.is_null()) return {};
  return fmt::format("<property name=\"{}\" value=\"{}\"/>\n", name,
                     xml_text(value.is_string() ? value.get<std::string>() : value.dump()));
}

std::string finding_xml(const Record& finding) {
  const Record& frames = finding.at("frames");
  const Record top = frames.empty() ? Record::object() : frames.front();
  const auto known = [&](const char* field) {
    return top.contains(field) && !top[field].is_null();
  };
  const std::string check = finding.value("check", "");
  std::string name = check + " in " + finding.value("process", "");
  if (known("function")) name += ", " + top.value("function", "");
  std::string place;
  if (known("file")) {
    name += fmt::format(":{}", top.value("line", 0U));
    place = fmt::format(R"( file="{}" line="{}")", xml_text(top.value("file", "")),
                        top.value("line", 0U));
  }
  std::string properties;
  for (const char* field : {"check", "seed", "host", "process", "pid", "qp"}) {
    properties += property_xml(field, finding.at(field));
  }
  return fmt::format(
      "<testcase classname=\"softhca.strict\" name=\"{}\"{}>\n<properties>\n{}</properties>\n"
      "<failure type=\"{}\" message=\"{}\">{}</failure>\n</testcase>\n",
      xml_text(name), place, properties, xml_text(check), xml_text(finding.value("headline", "")),
      message_xml(finding));
}

}  // namespace

std::vector<std::string> RunResult::silent_checks() const {
  std::vector<std::string> checks;
  for (const std::string_view name : check_names) {
    const auto names_it = [&](const Record& process) {
      const Record& acted = process.at("silent_checks");
      return std::find(acted.begin(), acted.end(), name) != acted.end();
    };
    if (std::ranges::any_of(records.processes, names_it)) checks.emplace_back(name);
  }
  return checks;
}

std::string json_report(const RunResult& result) {
  const RunRecords& records = result.records;
  const bool exited = WIFEXITED(result.status);
  const Record report{
      {"version", 1},
      {"command", result.command},
      {"exit_status", exited ? Record(WEXITSTATUS(result.status)) : Record()},
      {"signal", exited ? Record() : Record(signal_name(WTERMSIG(result.status)))},
      {"seconds", result.seconds},
      {"strict", result.strict},
      {"seed", result.seed ? Record(*result.seed) : Record()},
      {"summary", summary_of(records)},
      {"findings", messages_json(records.findings)},
      {"warnings", messages_json(records.warnings)},
      {"explanations", messages_json(records.explanations)},
      {"silent_checks", result.silent_checks()},
      {"processes", with_fields(records.processes,
                                {"host", "process", "pid", "operations", "bytes", "traffic"})}};
  return json_text(report, 2) + "\n";
}

std::string junit_report(const RunResult& result) {
  const RunRecords& records = result.records;
  std::string properties = property_xml("seed", result.seed ? Record(*result.seed) : Record());
  const Record summary = summary_of(records).flatten();
  for (const auto& [pointer, value] : summary.items()) {
    std::string name = pointer.substr(1);
    std::ranges::replace(name, '/', '.');
    properties += property_xml(name, value);
  }
  std::string messages;
  for (const auto* list : {&records.warnings, &records.explanations}) {
    for (const Record& message : *list) messages += message_xml(message);
  }
  std::string cases =
      fmt::format("<testcase classname=\"softhca.run\" name=\"{}\" time=\"{:.3f}\">\n",
                  xml_text(shell_command(result.command)), result.seconds);
  if (result.status != 0) {
    cases += fmt::format("<failure type=\"exit\" message=\"the program {}\"/>\n",
                         ending_of(result.status));
  }
  cases += "<system-err>" + messages + "</system-err>\n</testcase>\n";
  for (const Record& finding : records.findings) cases += finding_xml(finding);
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "<testsuite name=\"softhca\" tests=\"{}\" failures=\"{}\" errors=\"0\" time=\"{:.3f}\">\n"
      "<properties>\n{}</properties>\n{}</testsuite>\n</testsuites>\n",
      1 + records.findings.size(), records.findings.size() + (result.status != 0 ? 1 : 0),
      result.seconds, properties, cases);
}

}  // namespace softhca::cli
