// Nothing in this library catches, so a throw could only end the program. Saying so here keeps out
// the C++ runtime's emergency pool, which would take 71 KiB from every program's heap at its start.
#include <cxxabi.h>

#include <cstdlib>

namespace __cxxabiv1 {
extern "C" {

void* __cxa_allocate_exception(std::size_t /*size*/) noexcept { std::abort(); }
void __cxa_free_exception(void* /*exception*/) noexcept {}
__cxa_dependent_exception* __cxa_allocate_dependent_exception() noexcept { std::abort(); }
void __cxa_free_dependent_exception(__cxa_dependent_exception* /*exception*/) noexcept {}

}  // extern "C"
}  // namespace __cxxabiv1
