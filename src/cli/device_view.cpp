#include "cli/device_view.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "abi/control/tree_layout.hpp"
#include "base/device_set.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "config/options.hpp"
#include "model/catalog.hpp"

namespace softhca::cli {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> entries_of(const fs::path& directory) {
  return {fs::directory_iterator(directory), fs::directory_iterator()};
}

/// The classes' entries link into the whole tree, so that attributes and counters stay live.
void copy_tree(const fs::path& root, const fs::path& view, const std::vector<std::string>& hidden) {
  std::set<fs::path> hidden_functions;
  for (const std::string& name : hidden) {
    hidden_functions.insert(fs::read_symlink(root / "sys/class/infiniband" / name / "device"));
  }
  std::set<fs::path> hidden_nodes;
  for (const fs::path& kind : entries_of(root / "sys/class")) {
    const fs::path copy = view / "sys/class" / kind.filename();
    fs::create_directories(copy);
    for (const fs::path& entry : entries_of(kind)) {
      if (fs::is_symlink(entry) && hidden_functions.contains(fs::read_symlink(entry / "device"))) {
        hidden_nodes.insert(entry.filename());
      } else {
        fs::copy(entry, copy / entry.filename(),
                 fs::copy_options::copy_symlinks | fs::copy_options::recursive);
      }
    }
  }
  for (const char* shared : {"sys/devices", "sys/bus"}) {
    fs::create_symlink("../.." / root.filename() / shared, view / shared);
  }
  fs::create_directories(view / "dev/infiniband");
  for (const fs::path& node : entries_of(root / "dev/infiniband")) {
    if (!hidden_nodes.contains(node.filename())) fs::copy(node, view / "dev/infiniband");
  }
}

/// Programs that start at once may make the same view, so it appears in one step.
Outcome<> publish(const std::string& root, const std::string& view,
                  const std::vector<std::string>& hidden) {
  std::string draft = view + "-XXXXXX";
  if (::mkdtemp(draft.data()) == nullptr) return cannot("create", draft);
  try {
    copy_tree(root, draft, hidden);
    if (::rename(draft.c_str(), view.c_str()) != 0) fs::remove_all(draft);
  } catch (const fs::filesystem_error& error) {
    return cannot("create", view, error.code().value());
  }
  return ::access(view.c_str(), F_OK) == 0 ? Outcome<>{} : cannot("create", view);
}

}  // namespace

Outcome<std::string> make_view(const std::string& directory, std::string_view list) {
  SOFTHCA_LET(description, config::load(directory));
  const std::vector<model::Function> functions = model::functions_of(description.adapters);
  std::vector<std::string_view> names;
  for (const model::Function& function : functions) names.emplace_back(function.name);

  const std::string wanted_text = lowercase(list);
  const std::vector<std::string_view> wanted = split(wanted_text, ',');
  for (const std::string_view name : wanted) {
    if (std::ranges::count(names, name) != 0) continue;
    constexpr std::size_t most_listed = 16;
    return complain("--devices: there is no device " + in_quotes(name) + "; this fabric has " +
                    list_of(std::span(names).first(std::min(names.size(), most_listed))) +
                    (names.size() > most_listed ? " and more" : ""));
  }

  DeviceSet devices;
  std::vector<std::string> hidden;
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (std::ranges::count(wanted, names[index]) != 0) continue;
    devices.remove(index);
    hidden.emplace_back(names[index]);
  }
  // Inside another `run`, the preload library would show that run's view under the real path.
  const UniqueFd fabric = open_file(directory.c_str(), O_PATH | O_DIRECTORY);
  if (!fabric) return cannot("open", directory);
  const std::string root =
      "/proc/self/fd/" + std::to_string(fabric.get()) + std::string(control::tree_root);
  const std::string view = root + devices.text();
  if (::access(view.c_str(), F_OK) != 0) SOFTHCA_TRY(publish(root, view, hidden));
  return devices.text();
}

}  // namespace softhca::cli
