// Nothing in this library catches, so a throw could only end the program. Saying so here keeps out
// the parts of the C++ runtime that every program would pay for at its start: the emergency pool,
// which takes 71 KiB of heap, and the locales' constructors.
#include <cxxabi.h>

#include <cstdlib>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
namespace __cxxabiv1 {
extern "C" {

void* __cxa_allocate_exception(std::size_t /*size*/) noexcept { std::abort(); }
void __cxa_free_exception(void* /*exception*/) noexcept {}
__cxa_dependent_exception* __cxa_allocate_dependent_exception() noexcept { std::abort(); }
void __cxa_free_dependent_exception(__cxa_dependent_exception* /*exception*/) noexcept {}

}  // extern "C"
}  // namespace __cxxabiv1

// Weak, in case another release of the runtime has to be linked for one of their neighbours.
namespace std {

[[gnu::weak]] void __throw_bad_alloc() { abort(); }
[[gnu::weak]] void __throw_bad_array_new_length() { abort(); }
[[gnu::weak]] void __throw_bad_function_call() { abort(); }
[[gnu::weak]] void __throw_length_error(const char* /*what*/) { abort(); }
[[gnu::weak]] void __throw_logic_error(const char* /*what*/) { abort(); }
[[gnu::weak]] void __throw_out_of_range(const char* /*what*/) { abort(); }
[[gnu::weak]] void __throw_out_of_range_fmt(const char* /*format*/, ...) { abort(); }
[[gnu::weak]] void __throw_system_error(int /*error*/) { abort(); }

}  // namespace std
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
