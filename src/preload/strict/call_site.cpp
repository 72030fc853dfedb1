#include "preload/strict/call_site.hpp"

#include <link.h>
#include <unwind.h>

#include <climits>
#include <vector>

#include "base/complaint.hpp"
#include "model/catalog.hpp"
#include "preload/strict/symbols.hpp"
#include "preload/strict/words.hpp"

// The linker's name for the start of this library.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("hidden")]] const Elf64_Ehdr __ehdr_start;

namespace softhca::preload::strict {
namespace {

struct Frame {
  /// Of the call, in its file's own addresses, as addr2line takes them.
  std::uint64_t address = 0;
  /// Empty if the library has been unloaded.
  std::string file;
};

bool is_own_code(std::uint64_t address) {
  const std::uint64_t start = address_of(&__ehdr_start);
  const auto* segments =
      reinterpret_cast<const Elf64_Phdr*>(pointer_to(start + __ehdr_start.e_phoff));
  return std::ranges::any_of(
      std::span(segments, __ehdr_start.e_phnum), [&](const Elf64_Phdr& segment) {
        return segment.p_type == PT_LOAD && address - start - segment.p_vaddr < segment.p_memsz;
      });
}

std::string own_executable() {
  std::string path(PATH_MAX, '\0');
  path.resize(
      std::max(::syscall(SYS_readlinkat, 0L, "/proc/self/exe", path.data(), path.size()), 0L));
  return path;
}

Frame locate(std::uint64_t return_address) {
  Frame frame{return_address - 1};
  ::dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t /*size*/, void* argument) {
        Frame& wanted = *static_cast<Frame*>(argument);
        const std::uint64_t address = wanted.address - object->dlpi_addr;
        for (const Elf64_Phdr& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
          if (segment.p_type != PT_LOAD || address - segment.p_vaddr >= segment.p_memsz) continue;
          wanted = {address, *object->dlpi_name != '\0' ? object->dlpi_name : own_executable()};
          return 1;
        }
        return 0;
      },
      &frame);
  return frame;
}

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

/// softhca, libibverbs or a provider.
bool is_plumbing(const Frame& frame) {
  const std::string_view name = base_name(frame.file);
  return name.starts_with("libibverbs.") || name.starts_with("libsofthca-") ||
         std::ranges::any_of(model::provider_libraries,
                             [&](std::string_view start) { return name.starts_with(start); }) ||
         name.find("-rdmav") != name.npos;
}

}  // namespace

CallSite CallSite::here() {
  struct Walk {
    CallSite site;
    std::size_t count = 0;
  } walk;
  ::_Unwind_Backtrace(
      [](_Unwind_Context* context, void* argument) {
        auto& [site, count] = *static_cast<Walk*>(argument);
        const std::uint64_t address = ::_Unwind_GetIP(context);
        if (!is_own_code(address)) site.frames[count++] = address;
        return count < site.frames.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &walk);
  return walk.site;
}

std::string CallSite::backtrace() const {
  std::vector<Frame> callers;
  for (const std::uint64_t address : frames) {
    if (address == 0) break;
    callers.push_back(locate(address));
    if (is_plumbing(callers.back())) callers.clear();
  }
  std::string text;
  for (const Frame& frame : callers) {
    const std::string function = function_at(frame.file, frame.address);
    text += "\n\t" + hex(frame.address) + "\t" + printable(function) + "\t" + printable(frame.file);
    if (function == "main") break;
  }
  return text.empty() ? "\n  (no backtrace)" : text;
}

}  // namespace softhca::preload::strict
