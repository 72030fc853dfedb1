// Making a context's doorbell pages readable for peers, where doorbells carry the queues' indices.
// Peers reach nothing but a process's shared file, so the provider's mapping of the device file is
// replaced with a second view of pages in it. All calls need the session's mutex.
#pragma once

#include "preload/descriptors.hpp"
#include "preload/session.hpp"

namespace softhca::preload::doorbell_pages {

/// The address of the first view, which lasts as long as the file.
Result<std::uint64_t> share(Session& session, const OpenFile& file, std::size_t size);

}  // namespace softhca::preload::doorbell_pages
