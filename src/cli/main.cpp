// The grammar of the command line. CLI11 is slow to compile, so only this file sees it.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdio>
#include <cstring>

#include "base/text.hpp"
#include "cli/client.hpp"
#include "cli/commands.hpp"
#include "cli/doctor.hpp"
#include "cli/env.hpp"
#include "cli/fabric_arguments.hpp"
#include "cli/hosts.hpp"
#include "cli/supervised_run.hpp"
#include "config/adapter_option.hpp"

namespace softhca::cli {

int fail(const Complaint& complaint, int exit_status) {
  std::fprintf(stderr, "softhca: %s\n", complaint.text.c_str());
  return exit_status;
}

void warn(const std::string& text) { std::fprintf(stderr, "softhca: warning: %s\n", text.c_str()); }

namespace {

using Words = std::vector<std::string>;

constexpr std::uint64_t most_repeats = 1'000'000;

constexpr const char* fault_help =
    "A SPEC is a fault and then KEY=VALUE pairs, with commas between.\n"
    "  packets   drop=2%  duplicate=1%  reorder=1%  corrupt=1%  delay=1ms  rate=1Gbit\n"
    "  verbs     fail=reg_mr,errno=ENOMEM  fail=any,nth=3\n"
    "  objects   status=REM_ACCESS_ERR  qp-error  cq-overrun\n"
    "  ports     down  flap=1s  partition  fatal\n"
    "  filters   host= device= port= peer= process= qp= type= opcode=\n"
    "  when      nth= count= chance= after= for=";

CLI::Option* add_text(CLI::App& command, const char* name, std::optional<std::string>& value,
                      const char* help) {
  return command.add_option_function<std::string>(
      name, [&value](const std::string& given) { value = given; }, help);
}

CLI::Option* add_fabric(CLI::App& command, FabricName& name) {
  return add_text(command, "--fabric", name,
                  "Which fabric (default: that of the enclosing run, or 'default')")
      ->type_name("NAME");
}

/// Only for the help: `split_off_command` takes them out of CLI11's way.
void list_fabric_options(CLI::App& command) {
  std::vector options(config::options().begin(), config::options().end());
  options.insert(options.begin(), file_option);
  for (const config::Option& option : options) {
    if (option.help.empty()) continue;
    command.add_option("--" + std::string(option.name))
        ->description(std::string(option.help))
        ->type_name(std::string(option.value_name))
        ->group("Options of the fabric");
  }
}

/// Those that `run` and `env` share.
void add_joining_options(CLI::App& command, RunOptions& options) {
  list_fabric_options(command);
  add_text(command, "--devices", options.devices, "Show the program only these devices")
      ->type_name("DEVICE,...");
  add_text(command, "--no-access", options.no_access,
           "List these devices, but refuse to open them, as a container may")
      ->type_name("DEVICE,...");
  command.add_flag("--sticky", options.sticky,
                   "Keep the adapters for children that get another environment");
  command.add_flag("--quiet", options.quiet, "Do not explain failures on standard error");
  add_text(command, "--memory", options.memory,
           "copy: reach registered memory by system calls only, at a cost in speed")
      ->type_name("auto|copy");
}

/// Takes the fabric's options and the program off `words`, so that CLI11 never interprets them.
Outcome<FabricArguments> split_off_command(const CLI::App& run, Words& words, Words& command) {
  FabricArguments arguments;
  if (words.empty() || words.front() != run.get_name()) return arguments;
  auto word = words.begin() + 1;
  while (word != words.end() && *word != "--" && word->starts_with('-')) {
    SOFTHCA_LET(taken, arguments.take({word, words.end()}));
    word = words.erase(word, word + static_cast<std::ptrdiff_t>(taken));
    if (taken != 0) continue;
    const CLI::Option* option = run.get_option_no_throw(*word++);
    if (option != nullptr && option->get_items_expected_min() > 0 && word != words.end() &&
        *word != "--") {
      ++word;
    }
  }
  command.assign(word != words.end() && *word == "--" ? word + 1 : word, words.end());
  words.erase(word, words.end());
  return arguments;
}

int fail_usage(const CLI::App& app, const std::string& text) {
  const auto chosen = app.get_subcommands();
  const std::string command = chosen.empty() ? "" : chosen.front()->get_name() + " ";
  return fail(
      {text + (text.ends_with('?') ? " See" : "; see") + " 'softhca " + command + "--help'"},
      exit_usage);
}

std::string name_surplus(const CLI::App& app, const std::string& word) {
  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) command = command->get_subcommands().front();
  Words names;
  if (word.starts_with('-')) {
    for (const CLI::Option* option : command->get_options()) {
      for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
    }
  } else {
    for (const CLI::App* next : command->get_subcommands({})) {
      if (!next->get_group().empty()) names.push_back(next->get_name());
    }
  }
  const std::vector<std::string_view> choices(names.begin(), names.end());
  return (word.starts_with('-') ? "unknown option "
          : command == &app     ? "unknown command "
                                : "unexpected argument ") +
         in_quotes(word) + suggestion(word.substr(0, word.find('=')), choices);
}

/// `softhca --fabric NAME COMMAND` and `softhca help COMMAND`, in the order that the grammar has.
void put_in_usual_order(Words& words) {
  const std::size_t fabric = words.empty()                       ? 0
                             : words[0] == "--fabric"            ? 2
                             : words[0].starts_with("--fabric=") ? 1
                                                                 : 0;
  if (fabric != 0 && words.size() > fabric) {
    const auto command = words.begin() + static_cast<std::ptrdiff_t>(fabric);
    std::rotate(words.begin(), command, command + 1);
  }
  if (words.empty() || words[0] != "help") return;
  words.erase(words.begin());
  if (!words.empty() && words[0] == "help") words.clear();
  words.emplace_back("--help");
}

/// The command line of one of the runs of `--repeat`, less its fabric and its seed.
Words single_run(const std::string& name, const Words& words, const Words& command) {
  Words kept{name};
  const auto options_end = words.end() - std::ssize(command);
  for (auto word = words.begin(); word != options_end; ++word) {
    const std::string option = word->substr(0, word->find('='));
    if (option == "--repeat" || option == "--seed") {
      if (option == *word) ++word;
    } else if (option != "--private" && option != "--") {
      kept.push_back(*word);
    }
  }
  kept.emplace_back("--");
  kept.insert(kept.end(), command.begin(), command.end());
  return kept;
}

/// Reads and checks the files that only `run` has.
Outcome<> check_run_files(RunOptions& options) {
  if (options.suppressions_file) {
    SOFTHCA_LET(rules, config::read_suppressions(*options.suppressions_file));
    options.suppressions = std::move(rules);
  }
  return check_outputs(options);
}

int parse_and_execute(const std::string& own_name, Words words) {
  put_in_usual_order(words);
  const Words typed = words;
  CLI::App app("An RDMA adapter made of software: no hardware, no kernel module, no root.",
               "softhca");
  app.set_version_flag("--version", "softhca " SOFTHCA_VERSION);
  app.require_subcommand(0, 1);
  app.allow_extras();
  app.footer(
      "Example, in two terminals:\n  softhca run -- ib_write_bw\n"
      "  softhca run -- ib_write_bw 127.0.0.1");

  RunOptions run_options;
  CLI::App& run_command = *app.add_subcommand("run", "Run a program with RDMA adapters");
  run_command.footer("Adapter models: " + config::model_list() +
                     "\nAfter the options: -- PROGRAM [ARGUMENT...]\n"
                     "The program's exit status and signals pass through.");
  CLI::Option* named = add_fabric(run_command, run_options.fabric);
  run_command
      .add_flag("--private", run_options.is_private,
                "Start a fabric for this program and its children alone")
      ->excludes(named);
  add_text(run_command, "--host", run_options.host,
           "Run it on this host (default: that of the enclosing run, or the first)")
      ->type_name("NAME");
  run_command.add_flag("--mount-sysfs", run_options.mount_sysfs,
                       "Mount the adapters' sysfs, for programs that bypass libc");
  add_joining_options(run_command, run_options);
  add_text(run_command, "--report", run_options.report,
           "Write findings, explanations and totals as JSON, or as JUnit for FILE.xml")
      ->type_name("FILE");
  add_text(run_command, "--trace", run_options.trace, "Write a timeline that Perfetto opens")
      ->type_name("FILE");
  add_text(run_command, "--suppressions", run_options.suppressions_file,
           "Silence strict mode where a line CHECK:PATTERN says so")
      ->type_name("FILE");
  std::optional<std::string> repeat;
  add_text(run_command, "--repeat", repeat,
           "Run with N seeds, each in a private fabric, until one fails")
      ->type_name("N")
      ->excludes(named);

  std::string format = "sh";
  CLI::App& env_command = *app.add_subcommand(
      "env", "Print the variables that let a shell or a debugger join a fabric");
  env_command.footer("Adapter models: " + config::model_list() +
                     "\nUse it as in: eval \"$(softhca env)\"\n"
                     "The fabric is started if need be, and stays until 'softhca down'.");
  add_fabric(env_command, run_options.fabric);
  env_command.add_option("--format", format)->type_name("sh|fish|gdb|plain");
  add_joining_options(env_command, run_options);

  // The other commands on a fabric share the option that names it.
  FabricName fabric_name;
  const auto add_command = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, help)->footer("");
    add_fabric(command, fabric_name);
    return command;
  };
  bool as_json = false;
  CLI::App& status_command =
      add_command("status", "Show a fabric's adapters and processes, and what each waits for");
  status_command.add_flag("--json", as_json, "Print JSON");

  CLI::App& list_command =
      *app.add_subcommand("list", "Show the fabrics that are running")->footer("");
  list_command.add_flag("--json", as_json, "Print JSON");

  double interval = 1;
  int frames = 0;
  CLI::App& top_command =
      add_command("top", "Watch the rates of a fabric's ports and QPs; q ends it");
  top_command.add_option("--interval", interval, "Between frames (default: 1)")
      ->type_name("SECONDS");
  CLI::Option* counted =
      top_command.add_option("--frames,-n", frames, "Print so many frames, and end")
          ->type_name("N");

  bool follow = false;
  CLI::App& log_command = add_command("log", "Show the explanations of a whole fabric");
  log_command.add_flag("--follow,-f", follow, "Wait for the fabric, and go on until it ends");
  log_command.add_flag("--json", as_json, "Print one JSON object a line");

  std::string port;
  std::string state;
  CLI::App& port_command = add_command("port", "Pull or plug a port's cable");
  port_command.add_option("port", port, "As in mlx4_0:1")->type_name("DEVICE:PORT")->required();
  port_command.add_option("state", state, "What the port becomes")
      ->type_name("down|up")
      ->required();

  std::string device;
  std::string function_count;
  CLI::App& vfs_command = add_command("vfs", "Remove an adapter's virtual functions, or make them");
  vfs_command.add_option("device", device, "As in mlx4_0")->type_name("DEVICE")->required();
  vfs_command.add_option("count", function_count, "0 removes them all")->type_name("N")->required();

  std::string index;
  std::string row;
  CLI::App& pkey_command = add_command("pkey", "Choose a P_Key that a virtual function sees");
  pkey_command.add_option("port", port, "As in mlx4_1:1")->type_name("DEVICE:PORT")->required();
  pkey_command.add_option("index", index, "In its own table")->type_name("INDEX")->required();
  pkey_command.add_option("row", row, "In the physical table")->type_name("ROW|none")->required();

  std::string host;
  CLI::App& host_command = add_command("host", "Cut a host's power, stop it, or bring it back");
  host_command.add_option("name", host, "As in host2")->type_name("NAME")->required();
  host_command.add_option("change", state, "What happens to it")
      ->type_name("crash|freeze|resume|boot")
      ->required();

  std::string spec;
  Words fault_ids;
  CLI::App& fault_command =
      *app.add_subcommand("fault", "Inject faults into a running fabric")->footer(fault_help);
  fault_command.require_subcommand(0, 1);
  CLI::App& fault_add = *fault_command.add_subcommand("add", "Add a fault, and print its id");
  fault_add.add_option("spec", spec, "As in drop=2%")->type_name("SPEC")->required();
  CLI::App& fault_list =
      *fault_command.add_subcommand("list", "Show the faults, and how often they have struck")
           ->footer("");
  fault_list.add_flag("--json", as_json, "Print JSON");
  CLI::App& fault_clear = *fault_command.add_subcommand("clear", "Remove faults")->footer("");
  fault_clear.add_option("id", fault_ids, "Which (default: all)")->type_name("ID");
  for (CLI::App* command : {&fault_command, &fault_add, &fault_list, &fault_clear}) {
    add_fabric(*command, fabric_name);
  }

  add_command("down", "End a fabric, even while programs use it");

  const CLI::App& doctor_command =
      *app.add_subcommand("doctor", "Check that softhca works on this machine")->footer("");
  const CLI::App& self_test_command = *app.add_subcommand("self-test")->group("");

  DaemonOptions daemon_options;
  CLI::App& daemon_command = *app.add_subcommand("daemon")->group("");
  daemon_command.add_option("--directory", daemon_options.directory)->required();
  daemon_command.add_flag("--private", daemon_options.is_private);

  const bool is_env = !words.empty() && words.front() == env_command.get_name();
  const auto fabric_arguments =
      split_off_command(is_env ? env_command : run_command, words, run_options.command);
  if (!fabric_arguments) return fail(fabric_arguments.error(), exit_usage);
  try {
    app.parse(Words(words.rbegin(), words.rend()));
  } catch (const CLI::Success& request) {
    if (const Words surplus = app.remaining(); !surplus.empty() && typed.back() == "--help") {
      return fail_usage(app, name_surplus(app, surplus.front()));
    }
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return fail_usage(app, excerpt(error.what()));
  }
  if (const Words surplus = app.remaining(true); !surplus.empty()) {
    return fail_usage(app, name_surplus(app, surplus.front()));
  }

  if (run_command.parsed() || is_env) {
    if (run_options.command.empty() != is_env) {
      return fail_usage(
          app, is_env ? name_surplus(app, run_options.command.front()) : "no program to run");
    }
    const std::string memory = run_options.memory.value_or("auto");
    if (memory != "auto" && memory != "copy") {
      return fail_usage(app, "--memory takes 'auto' or 'copy', not " + in_quotes(memory));
    }
    const auto wanted = fabric_arguments->wanted();
    if (!wanted) return fail(wanted.error(), exit_usage);
    run_options.wanted = *wanted;
    if (is_env) return print_environment(run_options, format);
    if (const auto checked = check_run_files(run_options); !checked)
      return fail(checked.error(), exit_usage);
    if (!repeat) return run(run_options);
    const auto runs = parse_number("--repeat", *repeat, 1, most_repeats);
    if (!runs) return fail(runs.error(), exit_usage);
    return run_repeatedly(run_options, *runs, single_run(own_name, typed, run_options.command));
  }
  if (list_command.parsed()) return list_fabrics(as_json);
  if (doctor_command.parsed()) return doctor();
  if (self_test_command.parsed()) return self_test();
  if (daemon_command.parsed()) return serve(daemon_options);
  if (app.get_subcommands().empty()) return fail_usage(app, "no command given");

  const auto fabric = choose_fabric(fabric_name);
  if (!fabric) return fail(fabric.error(), exit_usage);
  if (port_command.parsed()) {
    if (state != "down" && state != "up") {
      return fail_usage(app, "a port goes 'down' or 'up', not " + in_quotes(state));
    }
    return switch_port(*fabric, port, state == "up");
  }
  if (host_command.parsed()) return change_host(*fabric, host, state);
  if (vfs_command.parsed()) return set_functions(*fabric, device, function_count);
  if (pkey_command.parsed()) return map_pkey(*fabric, port, index, row);
  if (status_command.parsed()) return status(*fabric, as_json);
  if (top_command.parsed()) {
    if (!(interval >= 0.05 && interval <= 3600)) {
      return fail_usage(app, "--interval takes 0.05 to 3600 seconds");
    }
    if (counted->count() != 0 && frames < 1) return fail_usage(app, "--frames takes 1 or more");
    return top(*fabric, interval, frames);
  }
  if (log_command.parsed()) return log(*fabric, follow, as_json);
  if (fault_add.parsed()) return add_fault(*fabric, spec);
  if (fault_list.parsed()) return list_faults(*fabric, as_json);
  if (fault_clear.parsed()) return clear_faults(*fabric, fault_ids);
  if (fault_command.parsed()) return fail_usage(app, "'fault' takes 'add', 'list' or 'clear'");
  return down(*fabric);
}

}  // namespace
}  // namespace softhca::cli

int main(int count, char** arguments) {
  try {
    if (count > 0 && std::string_view(::basename(arguments[0])) == "ssh") {
      return softhca::cli::ssh({arguments + 1, arguments + count});
    }
    return softhca::cli::parse_and_execute(count > 0 ? arguments[0] : "softhca",
                                           {arguments + std::min(count, 1), arguments + count});
  } catch (const std::exception& error) {
    return softhca::cli::fail({softhca::printable(error.what())});
  }
}
