// Strict mode's calls in a context, an extended CQ or an extended QP. Each tells the sanitizer, and
// calls the one that it has replaced.
#pragma once

#include <infiniband/verbs.h>

#include <map>
#include <mutex>

#include "preload/strict/sanitizer.hpp"

namespace softhca::preload::strict {

/// `cq` is the user handle of a CQ that is being created.
void wrap_context_of(std::uint64_t cq, const adapter::Model& model);
/// The provider fills these in afterwards, but only those that the program has asked for.
void clear_extended_calls(std::uint64_t cq);
/// Does nothing to a plain CQ.
void wrap_extended_cq(std::uint64_t cq);
void wrap_extended_qp(ibv_qp_ex& qp);

/// Guards each `Replaced`, and is held across fork.
std::mutex& wrappers_mutex();

/// The calls that were replaced in each object. They outlast a fork, as the objects do, and stay
/// until another object has the same address.
template <class Calls>
class Replaced {
 public:
  Calls& of(const void* object) {
    const std::lock_guard lock(wrappers_mutex());
    if (by_object_ == nullptr) by_object_ = new std::map<const void*, Calls>;
    return (*by_object_)[object];
  }

 private:
  std::map<const void*, Calls>* by_object_ = nullptr;
};

// Shared by the plain and the extended calls.

Request send_request(std::uint64_t id, ibv_wr_opcode opcode, unsigned flags, const CallSite& site);
void add_buffers(Request& request, const ibv_sge* list, std::size_t count);
/// After its buffers.
void aim(Request& request, std::uint32_t rkey, std::uint64_t address);
/// `length` is its byte_len, if the CQ has that.
void describe_success(Polled& completion, ibv_wc_opcode opcode,
                      std::optional<std::uint32_t> length);
/// For the fields that a failed completion lacks: it looks like a receive only if it is none.
constexpr int junk_byte(bool is_receive) { return is_receive ? 0x5a : 0xa5; }

}  // namespace softhca::preload::strict
