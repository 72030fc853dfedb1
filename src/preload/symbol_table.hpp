// Looking into a loaded object without the loader's help.
#pragma once

#include <link.h>

#include <cstdint>
#include <cstring>

namespace softhca::preload {

/// The dynamic symbols of one loaded object.
class SymbolTable {
 public:
  explicit SymbolTable(const link_map& object) : base_(object.l_addr) {
    for (const Elf64_Dyn* entry = object.l_ld; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == DT_GNU_HASH) locate(hashes_, *entry);
      if (entry->d_tag == DT_SYMTAB) locate(symbols_, *entry);
      if (entry->d_tag == DT_STRTAB) locate(names_, *entry);
      if (entry->d_tag == DT_VERSYM) locate(versions_, *entry);
    }
  }

  [[nodiscard]] bool searchable() const { return hashes_ != nullptr; }
  [[nodiscard]] bool is_libc() const { return find("gnu_get_libc_version") != nullptr; }

  [[nodiscard]] const char* text_at(std::uint64_t offset) const { return names_ + offset; }
  [[nodiscard]] const Elf64_Sym& symbol_at(std::uint64_t index) const { return symbols_[index]; }

  /// The definition that has the default version, unless any will do; or null.
  [[nodiscard]] const Elf64_Sym* find(const char* name, bool any_version = false) const {
    const Elf64_Versym not_default = any_version ? 0 : 0x8000;
    std::uint32_t hash = 5381;
    for (const char* at = name; *at != '\0'; ++at) hash = hash * 33 + *at;
    // Four words of header, and a Bloom filter that is not worth consulting.
    const std::uint32_t bucket_count = hashes_[0], first_symbol = hashes_[1];
    const std::uint32_t* buckets = hashes_ + 4 + hashes_[2] * (sizeof(Elf64_Addr) / 4);
    const std::uint32_t* chains = buckets + bucket_count;
    for (std::uint32_t index = bucket_count != 0 ? buckets[hash % bucket_count] : 0; index != 0;) {
      const std::uint32_t link = chains[index - first_symbol];
      const Elf64_Sym& symbol = symbols_[index];
      if ((link | 1) == (hash | 1) && symbol.st_shndx != SHN_UNDEF &&
          (versions_ == nullptr || (versions_[index] & not_default) == 0) &&
          std::strcmp(names_ + symbol.st_name, name) == 0) {
        return &symbol;
      }
      index = (link & 1) != 0 ? 0 : index + 1;
    }
    return nullptr;
  }

  /// The loader has added the base already, unless the dynamic section is read-only.
  template <class Table>
  void locate(const Table*& table, const Elf64_Dyn& entry) const {
    const Elf64_Addr address = entry.d_un.d_ptr;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    table = reinterpret_cast<const Table*>(address < base_ ? base_ + address : address);
  }

 private:
  Elf64_Addr base_;
  const std::uint32_t* hashes_ = nullptr;
  const Elf64_Sym* symbols_ = nullptr;
  const char* names_ = nullptr;
  const Elf64_Versym* versions_ = nullptr;
};

}  // namespace softhca::preload
