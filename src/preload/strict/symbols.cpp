#include "preload/strict/symbols.hpp"

#include <elf.h>
#include <fcntl.h>

#include <algorithm>
#include <vector>

#include "base/system.hpp"

// libstdc++'s demangler, in the form that does not allocate. 0 is success.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __gcclibcxx_demangle_callback(const char* name,
                                             void (*append)(const char*, std::size_t, void*),
                                             void* argument);

namespace softhca::preload::strict {
namespace {

constexpr std::size_t longest_symbol = 1024;
constexpr std::size_t longest_name = 120;
constexpr std::uint64_t symbols_per_read = 2048;

/// Fewer if the file ends.
template <class Plain>
std::vector<Plain> read_at(const UniqueFd& file, std::uint64_t offset, std::size_t count) {
  std::vector<Plain> values(count);
  const long size =
      ::syscall(SYS_pread64, file.get(), values.data(), count * sizeof(Plain), offset);
  values.resize(std::max(size, 0L) / sizeof(Plain));
  return values;
}

std::optional<Elf64_Sym> find_function(const UniqueFd& file, const Elf64_Shdr& table,
                                       std::uint64_t address) {
  const std::uint64_t count = table.sh_size / sizeof(Elf64_Sym);
  for (std::uint64_t at = 0; at < count; at += symbols_per_read) {
    const auto symbols = read_at<Elf64_Sym>(file, table.sh_offset + at * sizeof(Elf64_Sym),
                                            std::min(count - at, symbols_per_read));
    if (symbols.empty()) break;
    for (const Elf64_Sym& symbol : symbols) {
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && address - symbol.st_value < symbol.st_size) {
        return symbol;
      }
    }
  }
  return std::nullopt;
}

std::string demangled(const char* symbol) {
  std::string name;
  const auto append = [](const char* text, std::size_t size, void* to) {
    static_cast<std::string*>(to)->append(text, size);
  };
  if (__gcclibcxx_demangle_callback(symbol, append, &name) != 0) name = symbol;
  return name.size() > longest_name ? name.substr(0, longest_name) + "..." : name;
}

}  // namespace

std::string function_at(const std::string& file, std::uint64_t address) {
  const UniqueFd elf = open_file(file.c_str(), O_RDONLY | O_NONBLOCK);
  const auto header = read_at<Elf64_Ehdr>(elf, 0, 1);
  if (header.empty() || std::memcmp(header[0].e_ident, ELFMAG, SELFMAG) != 0) return {};
  const auto sections = read_at<Elf64_Shdr>(elf, header[0].e_shoff, header[0].e_shnum);
  for (const Elf64_Shdr& table : sections) {
    const bool has_symbols = table.sh_type == SHT_SYMTAB || table.sh_type == SHT_DYNSYM;
    if (!has_symbols || table.sh_link >= sections.size()) continue;
    if (const auto symbol = find_function(elf, table, address)) {
      auto name =
          read_at<char>(elf, sections[table.sh_link].sh_offset + symbol->st_name, longest_symbol);
      name.push_back('\0');
      return demangled(name.data());
    }
  }
  return {};
}

}  // namespace softhca::preload::strict
