// Under RTLD_DEEPBIND the loader binds a plug-in straight to libc, past our hooks. This binds
// rdma-core's imports again, as they would be without that flag. The rest of the plug-in gets only
// those hooks that are sure to lead to the function that it has now.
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

SOFTHCA_EVERYDAY const link_map& own_object() {
  const link_map* object = _r_debug.r_map;
  while (object->l_ld != _DYNAMIC) object = object->l_next;
  return *object;
}

/// Whether libc defines it, and apart from us nobody else.
SOFTHCA_EVERYDAY bool is_only_libcs(const char* name) {
  bool in_libc = false;
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    const SymbolTable table(*object);
    if (!table.searchable()) return false;
    if (object->l_ld == _DYNAMIC || table.find(name, true) == nullptr) continue;
    in_libc = table.is_libc();
    if (!in_libc) break;
  }
  return in_libc;
}

/// They have to stay with the allocator that the object's `malloc` is of.
bool frees(std::string_view name) { return name == "free" || name == "realloc"; }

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
SOFTHCA_EVERYDAY bool passes_us_by(std::uint64_t address) {
  bool after_us = false;
  for (const link_map* object = _r_debug.r_map; object != nullptr; object = object->l_next) {
    if (object->l_addr <= address && address < address_of(object->l_ld)) return after_us;
    after_us = after_us || object->l_ld == _DYNAMIC;
  }
  return false;
}

/// Whether the loader has made that page read-only after relocating it.
SOFTHCA_EVERYDAY bool is_sealed(std::uint64_t address) {
  // Only the loader knows where program headers are: patchelf moves them.
  const auto has_it = [](dl_phdr_info* object, std::size_t /*size*/, void* wanted) -> int {
    return std::ranges::any_of(
        std::span(object->dlpi_phdr, object->dlpi_phnum), [&](const Elf64_Phdr& segment) {
          const std::uint64_t start = object->dlpi_addr + segment.p_vaddr;
          return segment.p_type == PT_GNU_RELRO && page_floor(start) <= address_of(wanted) &&
                 address_of(wanted) < page_floor(start + segment.p_memsz);
        });
  };
  return ::dl_iterate_phdr(has_it, pointer_to(address)) != 0;
}

SOFTHCA_EVERYDAY void set_slot(std::uint64_t slot, std::uint64_t value) {
  const auto protect = [&](int protection) {
    return ::syscall(SYS_mprotect, page_floor(slot), page_size(), protection) == 0;
  };
  const bool sealed = is_sealed(slot);
  if (sealed && !protect(PROT_READ | PROT_WRITE)) return;
  store(pointer_to(slot), value);
  if (sealed) protect(PROT_READ);
}

SOFTHCA_EVERYDAY void bind_imports(const link_map& object, Elf64_Sxword start_tag,
                                   Elf64_Sxword size_tag) {
  const link_map& ours = own_object();
  const SymbolTable table(object), hooks(ours);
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
    const char* name = table.text_at(symbol.st_name);
    const Elf64_Sym* hook = hooks.find(name, true);
    if (hook == nullptr || !passes_us_by(load<std::uint64_t>(pointer_to(slot)))) continue;
    if (is_only_libcs(name)) {
      set_slot(slot, ours.l_addr + hook->st_value);
    } else if (is_of_rdma_core(object) && !frees(name)) {
      if (const std::uint64_t usual = usual_binding(name)) set_slot(slot, usual);
    }
  }
}

[[gnu::noinline]] SOFTHCA_EVERYDAY void bind_again(const link_map& object) {
  if (fabric_directory() == nullptr) return;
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
  if (object != nullptr) bind_again(*object);
}
