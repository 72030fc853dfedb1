#include "preload/next.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cerrno>
#include <cstring>

#include "preload/symbol_table.hpp"

namespace softhca::preload {
namespace {

struct Definition {
  const link_map* object = nullptr;
  const Elf64_Sym* symbol = nullptr;
};

/// What lies between this library and the loader came with the program and never goes, so the walk
/// needs no lock. Empty if it cannot tell.
Definition find_among_first_objects(const char* name, bool any_version) {
  const link_map* object = _r_debug.r_map;
  while (object != nullptr && object->l_ld != _DYNAMIC) object = object->l_next;
  while (object != nullptr && (object = object->l_next) != nullptr &&
         object->l_addr != _r_debug.r_ldbase) {
    const SymbolTable table(*object);
    if (!table.searchable()) break;
    if (const auto* symbol = table.find(name, any_version)) return {object, symbol};
  }
  return {};
}

}  // namespace

[[gnu::flatten, gnu::noinline]] SOFTHCA_EVERYDAY void* find_next_definition(const char* name,
                                                                            bool any_version) {
  const auto [object, symbol] = find_among_first_objects(name, any_version);
  if (symbol != nullptr && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(object->l_addr + symbol->st_value);
  }
  const int saved = errno;
  void* found = ::dlsym(RTLD_NEXT, name);
  if (found == nullptr) ::dlerror();  // The program must not find our error there.
  errno = saved;
  return found;
}

SOFTHCA_EVERYDAY void* find_next_definition(const char* name, bool any_version,
                                            std::atomic<void*>& cache) {
  void* found = find_next_definition(name, any_version);
  cache.store(found, std::memory_order_relaxed);
  return found;
}

bool is_next_in_libc(const char* name) {
  const auto [object, symbol] = find_among_first_objects(name, true);
  return symbol != nullptr && SymbolTable(*object).is_libc();
}

bool runs_under_valgrind() {
  for (const link_map* object = _r_debug.r_map;
       object != nullptr && object->l_addr != _r_debug.r_ldbase; object = object->l_next) {
    if (std::strstr(object->l_name, "/vgpreload_core") != nullptr) return true;
  }
  return false;
}

}  // namespace softhca::preload
