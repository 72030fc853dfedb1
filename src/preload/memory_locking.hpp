// `mlockall` for a process that has softhca's large sparse mappings. The real call would fill them,
// and count them against the limit of locked memory.
#pragma once

namespace softhca::preload {

int lock_programs_memory(int flags);

}  // namespace softhca::preload
