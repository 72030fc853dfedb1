#include "abi/control/program_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

namespace softhca::control {
namespace {

/// Linux's limit.
constexpr int max_interpreters = 4;

/// Opening anything but a regular file may have an effect.
UniqueFd open_program(const char* path) {
  struct stat status {};
  if (::syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) != 0 || !S_ISREG(status.st_mode)) {
    return {};
  }
  return open_file(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
}

std::optional<InterpreterPath> interpreter_in(const UniqueFd& file) {
  InterpreterPath line{}, path{};
  ::syscall(SYS_pread64, file.get(), line.data(), line.size() - 1, 0L);
  std::string_view text = line.data();
  if (!text.starts_with("#!")) return std::nullopt;
  text.remove_prefix(std::min(text.find_first_not_of(" \t", 2), text.size()));
  text = text.substr(0, text.find_first_of(" \t\n"));
  text.copy(path.data(), text.size());
  return text.empty() ? std::nullopt : std::optional(path);
}

}  // namespace

std::optional<InterpreterPath> interpreter_of(const char* path) {
  return interpreter_in(open_program(path));
}

template <class Plain>
std::optional<Plain> ProgramFile::read_at(std::uint64_t offset) const {
  Plain value{};
  const long size = ::syscall(SYS_pread64, file_.get(), &value, sizeof value, offset);
  return size == sizeof value ? std::optional(value) : std::nullopt;
}

template <class Wanted>
std::optional<Elf64_Phdr> ProgramFile::find_segment(Wanted wanted) const {
  for (std::uint64_t i = 0; i < header_.e_phnum; ++i) {
    const auto segment = read_at<Elf64_Phdr>(header_.e_phoff + i * header_.e_phentsize);
    if (!segment || wanted(*segment)) return segment;
  }
  return std::nullopt;
}

template <class Wanted>
std::optional<Elf64_Dyn> ProgramFile::find_dynamic_entry(Wanted wanted) const {
  const auto table = find_segment([](const auto& one) { return one.p_type == PT_DYNAMIC; });
  for (std::uint64_t at = 0; table && at < table->p_filesz; at += sizeof(Elf64_Dyn)) {
    const auto entry = read_at<Elf64_Dyn>(table->p_offset + at);
    if (!entry || entry->d_tag == DT_NULL) break;
    if (wanted(*entry)) return entry;
  }
  return std::nullopt;
}

bool ProgramFile::text_has(std::uint64_t offset, std::string_view part) const {
  std::array<char, 256> text{};
  ::syscall(SYS_pread64, file_.get(), text.data(), text.size() - 1, offset);
  return std::string_view(text.data()).find(part) != std::string_view::npos;
}

ProgramFile::ProgramFile(const char* path) : file_(open_program(path)) {
  for (int depth = 0; depth <= max_interpreters; ++depth) {
    const auto header = read_at<Elf64_Ehdr>(0);
    if (header && std::memcmp(header->e_ident, ELFMAG, SELFMAG) == 0) {
      header_ = *header;
      return;
    }
    const auto next = interpreter_in(file_);
    if (!next) return;
    interpreter_ = next;
    file_ = open_program(next->data());
  }
}

ProgramFile::Format ProgramFile::format() const {
  if (header_.e_ident[EI_CLASS] == ELFCLASSNONE) return Format::unknown;
  if (header_.e_ident[EI_CLASS] != ELFCLASS64) return Format::of_32_bits;
  if (const auto loader = find_segment([](const auto& one) { return one.p_type == PT_INTERP; })) {
    return text_has(loader->p_offset, "ld-musl") ? Format::musl : Format::glibc;
  }
  // The dynamic loader names no loader either, but unlike a static program it has a soname.
  const auto is_soname = [](const auto& entry) { return entry.d_tag == DT_SONAME; };
  return find_dynamic_entry(is_soname) ? Format::glibc : Format::statically_linked;
}

bool ProgramFile::is_go() const {
  const auto section = [&](std::uint64_t index) {
    return read_at<Elf64_Shdr>(header_.e_shoff + index * header_.e_shentsize);
  };
  const auto names = section(header_.e_shstrndx);
  for (std::uint64_t i = 0; names && i < header_.e_shnum; ++i) {
    const auto one = section(i);
    if (one && text_has(names->sh_offset + one->sh_name, ".go.buildinfo")) return true;
  }
  return false;
}

bool ProgramFile::needs_rdma_core() const {
  const auto names = find_dynamic_entry([](const auto& entry) { return entry.d_tag == DT_STRTAB; });
  if (!names) return false;
  const auto holder = find_segment([&](const auto& one) {
    return one.p_type == PT_LOAD && names->d_un.d_ptr - one.p_vaddr < one.p_filesz;
  });
  if (!holder) return false;
  const auto is_rdma_core = [&](const auto& entry) {
    const std::uint64_t name =
        holder->p_offset + names->d_un.d_ptr - holder->p_vaddr + entry.d_un.d_val;
    return entry.d_tag == DT_NEEDED &&
           (text_has(name, "libibverbs.so") || text_has(name, "librdmacm.so"));
  };
  return find_dynamic_entry(is_rdma_core).has_value();
}

}  // namespace softhca::control
