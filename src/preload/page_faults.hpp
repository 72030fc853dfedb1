// Hardware's registration faults a region's pages in, and ours leaves them alone. Only a program
// with a userfaultfd can tell: libfabric's registration cache watches ranges after it has
// registered them, and never answers a later read fault. So such a program's pages are brought in.
#pragma once

#include "abi/uverbs/requests.hpp"

namespace softhca::preload {

void note_userfaultfd();
/// Call it before the command, with no lock held: the faults' handler may call verbs itself.
void fault_region_in(const uverbs::Request& request);

}  // namespace softhca::preload
