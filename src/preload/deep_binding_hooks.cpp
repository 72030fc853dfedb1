// Under RTLD_DEEPBIND the loader binds rdma-core straight to libc, past our hooks. This binds its
// imports again, as they would be without that flag. The rest of the plug-in stays as it is.
//
// A hook on `dlopen` could not do that: the loader takes the search path from the caller's address.
// But each library's `_init` calls the profiler's `__gmon_start__` if anybody defines it. That is
// after the library has been relocated, and before its constructors run.
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>
#include <string_view>

#include "base/bytes.hpp"
#include "base/system.hpp"
#include "model/catalog.hpp"
#include "preload/environment.hpp"
#include "preload/next.hpp"
#include "preload/symbol_table.hpp"

namespace softhca::preload {
namespace {

#if defined(__x86_64__)
constexpr std::array import_types{R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT};
#elif defined(__aarch64__)
constexpr std::array import_types{R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT};
#else
constexpr std::array import_types{R_PPC64_JMP_SLOT, R_PPC64_GLOB_DAT};
#endif

/// rdma-core reaches netlink through libnl. Providers that libibverbs loads itself are bound as
/// usual, but a plug-in may link one for its direct verbs.
constexpr std::array<std::string_view, 4> rdma_core_names{"libibverbs", "librdmacm", "libibumad",
                                                          "libnl-3"};

/// The object that has this code, unless it came with the program: those lie before the loader.
/// Its dynamic section follows its code.
SOFTHCA_EVERYDAY const link_map* late_object_at(std::uint64_t code) {
  bool late = false;
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    if (object->l_addr <= code && code < address_of(object->l_ld)) return late ? object : nullptr;
    late = late || object->l_addr == _r_debug.r_ldbase;
  }
  return nullptr;
}

bool is_of_rdma_core(const link_map& object) {
  std::string_view name = object.l_name;
  name.remove_prefix(name.rfind('/') + 1);
  const auto starts = [&](std::string_view start) { return name.starts_with(start); };
  return std::ranges::any_of(rdma_core_names, starts) ||
         std::ranges::any_of(model::provider_libraries, starts);
}

/// For one of our hooks, its address, or that of a definition that goes before it. Otherwise 0.
std::uint64_t usual_binding(const char* name) {
  std::uint64_t first = 0;
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    const SymbolTable table(*object);
    const bool ours = object->l_ld == _DYNAMIC;
    if (!table.searchable()) continue;
    const Elf64_Sym* symbol = table.find(name, ours);
    if (symbol != nullptr && ELF64_ST_TYPE(symbol->st_info) != STT_FUNC) return 0;
    if (symbol != nullptr && first == 0) first = object->l_addr + symbol->st_value;
    if (ours) return symbol != nullptr ? first : 0;
  }
  return 0;
}

/// Whether the address lies in an object after ours: in libc, or for a lazy import in its own.
bool passes_us_by(std::uint64_t address) {
  bool after_us = false;
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    if (object->l_addr <= address && address < address_of(object->l_ld)) return after_us;
    after_us = after_us || object->l_ld == _DYNAMIC;
  }
  return false;
}

/// The pages that the loader has made read-only after relocating them.
std::pair<std::uint64_t, std::uint64_t> sealed_pages_of(const link_map& object) {
  // A library's first segment starts with its headers.
  const auto header = load<Elf64_Ehdr>(pointer_to(object.l_addr));
  for (std::uint64_t i = 0; i < header.e_phnum; ++i) {
    const auto segment =
        load<Elf64_Phdr>(pointer_to(object.l_addr + header.e_phoff + i * sizeof(Elf64_Phdr)));
    if (segment.p_type != PT_GNU_RELRO) continue;
    const std::uint64_t start = object.l_addr + segment.p_vaddr;
    return {page_floor(start), page_floor(start + segment.p_memsz)};
  }
  return {};
}

void set_slot(const link_map& object, std::uint64_t slot, std::uint64_t value) {
  const auto [begin, end] = sealed_pages_of(object);
  const bool sealed = begin <= slot && slot < end;
  if (sealed && ::syscall(SYS_mprotect, begin, end - begin, PROT_READ | PROT_WRITE) != 0) return;
  store(pointer_to(slot), value);
  if (sealed) ::syscall(SYS_mprotect, begin, end - begin, PROT_READ);
}

void bind_imports(const link_map& object, Elf64_Sxword start_tag, Elf64_Sxword size_tag) {
  const SymbolTable table(object);
  const Elf64_Rela* relocations = nullptr;
  std::size_t size = 0;
  for (const Elf64_Dyn* entry = object.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == start_tag) table.locate(relocations, *entry);
    if (entry->d_tag == size_tag) size = entry->d_un.d_val;
  }
  for (const Elf64_Rela& relocation : std::span(relocations, size / sizeof(Elf64_Rela))) {
    const auto type = static_cast<int>(ELF64_R_TYPE(relocation.r_info));
    if (type != import_types[0] && type != import_types[1]) continue;
    const std::uint64_t slot = object.l_addr + relocation.r_offset;
    const Elf64_Sym& symbol = table.symbol_at(ELF64_R_SYM(relocation.r_info));
    if (symbol.st_shndx != SHN_UNDEF) continue;
    const std::uint64_t usual = usual_binding(table.text_at(symbol.st_name));
    if (usual != 0 && passes_us_by(load<std::uint64_t>(pointer_to(slot)))) {
      set_slot(object, slot, usual);
    }
  }
}

[[gnu::noinline]] void bind_if_rdma_core(const link_map& object) {
  if (!is_of_rdma_core(object) || fabric_directory() == nullptr) return;
  const int saved = errno;
  bind_imports(object, DT_JMPREL, DT_PLTRELSZ);
  bind_imports(object, DT_RELA, DT_RELASZ);
  errno = saved;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
SOFTHCA_HOOK void __gmon_start__() {
  const link_map* object = late_object_at(softhca::address_of(__builtin_return_address(0)));
  if (object != nullptr) bind_if_rdma_core(*object);
}
