#include "diagnose/source_lines.hpp"

#include <cxxabi.h>
#include <dlfcn.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <span>

#include "base/system.hpp"

namespace softhca::daemon {
namespace {

constexpr std::size_t most_modules = 32;

/// Not linked: every `softhca run` would load it, and every machine would need it.
struct Libdw {
  /// Null if it is not installed.
  static const Libdw* get() {
    static const Libdw library;
    return library.complete ? &library : nullptr;
  }

  static void* open() {
    // It would fetch missing files from those servers.
    ::unsetenv("DEBUGINFOD_URLS");
    return ::dlopen("libdw.so.1", RTLD_NOW);
  }
  void* find(const char* name) {
    void* found = handle != nullptr ? ::dlsym(handle, name) : nullptr;
    complete = complete && found != nullptr;
    return found;
  }

  void* handle = open();
  bool complete = true;
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SOFTHCA_FROM_LIBDW(name) decltype(&::name) name = decltype(&::name)(find(#name))
  SOFTHCA_FROM_LIBDW(dwfl_begin);
  SOFTHCA_FROM_LIBDW(dwfl_end);
  SOFTHCA_FROM_LIBDW(dwfl_report_elf);
  SOFTHCA_FROM_LIBDW(dwfl_report_end);
  SOFTHCA_FROM_LIBDW(dwfl_standard_find_debuginfo);
  SOFTHCA_FROM_LIBDW(dwfl_module_nextcu);
  SOFTHCA_FROM_LIBDW(dwarf_haspc);
  SOFTHCA_FROM_LIBDW(dwarf_getsrc_die);
  SOFTHCA_FROM_LIBDW(dwarf_linesrc);
  SOFTHCA_FROM_LIBDW(dwarf_lineno);
  SOFTHCA_FROM_LIBDW(dwarf_getsrcfiles);
  SOFTHCA_FROM_LIBDW(dwarf_filesrc);
  SOFTHCA_FROM_LIBDW(dwarf_child);
  SOFTHCA_FROM_LIBDW(dwarf_siblingof);
  SOFTHCA_FROM_LIBDW(dwarf_tag);
  SOFTHCA_FROM_LIBDW(dwarf_attr_integrate);
  SOFTHCA_FROM_LIBDW(dwarf_formstring);
  SOFTHCA_FROM_LIBDW(dwarf_formudata);
#undef SOFTHCA_FROM_LIBDW
};

/// The compilation unit that holds an address.
class Unit {
 public:
  Unit(Dwarf_Die& die, Dwarf_Addr address) : die_(die), address_(address) {}

  std::vector<Frame> frames_at(const Frame& outermost) {
    Frame place = outermost;
    Dwarf_Line* row = dw_.dwarf_getsrc_die(&die_, address_);
    if (int line = 0; row != nullptr && dw_.dwarf_lineno(row, &line) == 0) {
      set_place(place, dw_.dwarf_linesrc(row, nullptr, nullptr), line);
    }
    std::vector<Dwarf_Die> functions;
    find_functions(die_, functions, 0);
    std::vector<Frame> frames;
    for (; functions.size() > 1; functions.pop_back()) {
      Dwarf_Die& inlined = functions.back();
      frames.emplace_back(place).function = name_of(inlined);
      Dwarf_Files* files = nullptr;
      dw_.dwarf_getsrcfiles(&die_, &files, nullptr);
      set_place(place, dw_.dwarf_filesrc(files, number(inlined, DW_AT_call_file), nullptr, nullptr),
                number(inlined, DW_AT_call_line));
    }
    if (place.function.empty() && !functions.empty()) place.function = name_of(functions[0]);
    frames.push_back(place);
    return frames;
  }

 private:
  /// The outermost first. A lambda's code is described inside a function that does not hold it.
  bool find_functions(Dwarf_Die& parent, std::vector<Dwarf_Die>& functions, int depth) {
    constexpr int deepest = 200;
    Dwarf_Die child{};
    for (int end = dw_.dwarf_child(&parent, &child); end == 0 && depth < deepest;
         end = dw_.dwarf_siblingof(&child, &child)) {
      const int tag = dw_.dwarf_tag(&child);
      const bool holds = (tag == DW_TAG_subprogram || tag == DW_TAG_inlined_subroutine) &&
                         dw_.dwarf_haspc(&child, address_) == 1;
      if (holds) functions.push_back(child);
      if (find_functions(child, functions, depth + 1) || holds) return true;
    }
    return false;
  }

  std::string text(Dwarf_Die& die, unsigned name) const {
    Dwarf_Attribute attribute{};
    const char* found = dw_.dwarf_formstring(dw_.dwarf_attr_integrate(&die, name, &attribute));
    return found != nullptr ? found : "";
  }

  Dwarf_Word number(Dwarf_Die& die, unsigned name) const {
    Dwarf_Attribute attribute{};
    Dwarf_Word found = 0;
    dw_.dwarf_formudata(dw_.dwarf_attr_integrate(&die, name, &attribute), &found);
    return found;
  }

  std::string name_of(Dwarf_Die& function) const {
    const std::string symbol = text(function, DW_AT_linkage_name);
    const std::unique_ptr<char, void (*)(void*)> demangled(
        abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
    return demangled && symbol.starts_with("_Z") ? demangled.get() : text(function, DW_AT_name);
  }

  void set_place(Frame& frame, const char* file, std::uint64_t line) const {
    frame.line = file != nullptr ? static_cast<std::uint32_t>(line) : 0;
    frame.file.clear();
    if (frame.line == 0) return;
    frame.file = (std::filesystem::path(text(die_, DW_AT_comp_dir)) / file).lexically_normal();
  }

  const Libdw& dw_ = *Libdw::get();
  Dwarf_Die& die_;
  Dwarf_Addr address_;
};

}  // namespace

Dwfl_Module* SourceLines::load(int pid, const std::string& path) {
  const Libdw* dw = Libdw::get();
  if (dw == nullptr || path.empty()) return nullptr;
  // The program may be in a container, or have opened a library by a relative path.
  const std::string there =
      "/proc/" + std::to_string(pid) + (path.starts_with('/') ? "/root" : "/cwd/") + path;
  UniqueFd file = open_file(there.c_str(), O_RDONLY | O_NONBLOCK);
  if (!file) file = open_file(path.c_str(), O_RDONLY | O_NONBLOCK);
  struct stat about {};
  if (::fstat(file.get(), &about) != 0 || !S_ISREG(about.st_mode)) return nullptr;
  if (modules_.size() == most_modules) modules_.clear();
  const auto [at, is_new] = modules_.try_emplace(
      {about.st_dev, about.st_ino, about.st_ctim.tv_sec, about.st_ctim.tv_nsec});
  Module& known = at->second;
  if (!is_new) return known.module;

  static const Dwfl_Callbacks callbacks{.find_debuginfo = dw->dwfl_standard_find_debuginfo};
  known.session.reset(dw->dwfl_begin(&callbacks), dw->dwfl_end);
  if (!known.session) return nullptr;
  known.module =
      dw->dwfl_report_elf(known.session.get(), path.c_str(), path.c_str(), file.get(), 0, true);
  if (known.module != nullptr) file.release();
  dw->dwfl_report_end(known.session.get(), nullptr, nullptr);
  return known.module;
}

std::vector<Frame> SourceLines::resolve(int pid, Frame frame) {
  if (Dwfl_Module* module = load(pid, frame.module)) {
    const Libdw& dw = *Libdw::get();
    Dwarf_Addr bias = 0;
    // libdw's own look-up needs a table of ranges, which clang does not write.
    for (Dwarf_Die* unit = nullptr; (unit = dw.dwfl_module_nextcu(module, unit, &bias));) {
      if (dw.dwarf_haspc(unit, frame.address - bias) != 1) continue;
      return Unit(*unit, frame.address - bias).frames_at(frame);
    }
  }
  return {std::move(frame)};
}

}  // namespace softhca::daemon
