// Giving a context's doorbell pages back. Numbers are reused round-robin, so a program that keeps
// making queues would otherwise come to touch them all.
#pragma once

#include <optional>

#include "adapter/context.hpp"

namespace softhca::uverbs {

/// The page with the doorbells of this QP or CQ, if no other queue has one there.
std::optional<std::uint64_t> sole_doorbell_page(const adapter::Object& object);
/// While the context's owner waits for a command's answer, so that the page is still its
/// doorbells'.
void give_back_page(const adapter::Context& context, std::uint64_t page);

}  // namespace softhca::uverbs
