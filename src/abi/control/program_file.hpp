// What an executable file tells of whether the preload library can serve it. Nothing here needs the
// heap, so a child of `vfork` may ask.
#pragma once

#include <elf.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/system.hpp"

namespace softhca::control {

/// Linux's limit for the first line of a script.
using InterpreterPath = std::array<char, 256>;

/// The interpreter that a script names; nothing for other files.
std::optional<InterpreterPath> interpreter_of(const char* path);

class ProgramFile {
 public:
  enum class Format : std::uint8_t { unknown, glibc, musl, statically_linked, of_32_bits };

  /// For a script, that of its interpreter.
  explicit ProgramFile(const char* path);

  [[nodiscard]] const std::optional<InterpreterPath>& interpreter() const { return interpreter_; }
  [[nodiscard]] Format format() const;
  [[nodiscard]] bool is_go() const;
  /// Whether it names libibverbs or librdmacm itself.
  [[nodiscard]] bool needs_rdma_core() const;

 private:
  template <class Plain>
  [[nodiscard]] std::optional<Plain> read_at(std::uint64_t offset) const;
  template <class Wanted>
  [[nodiscard]] std::optional<Elf64_Phdr> find_segment(Wanted wanted) const;
  template <class Wanted>
  [[nodiscard]] std::optional<Elf64_Dyn> find_dynamic_entry(Wanted wanted) const;
  /// Whether the start of the string there has `part` in it.
  [[nodiscard]] bool text_has(std::uint64_t offset, std::string_view part) const;

  std::optional<InterpreterPath> interpreter_;
  UniqueFd file_;
  /// All zero if it is no ELF file.
  Elf64_Ehdr header_{};
};

}  // namespace softhca::control
