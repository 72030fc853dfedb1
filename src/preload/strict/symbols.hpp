// The names of functions, from an ELF file's symbol table, and without malloc.
#pragma once

#include <cstdint>
#include <string>

namespace softhca::preload::strict {

/// Demangled, and cut if it is long. Empty if the file has no symbol there.
std::string function_at(const std::string& file, std::uint64_t address);

}  // namespace softhca::preload::strict
