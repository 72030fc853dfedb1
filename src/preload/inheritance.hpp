// Letting the child of a fork destroy its copies of its parent's objects. The objects themselves
// stay with the parent. All calls need the session's mutex.
#pragma once

#include "abi/uverbs/requests.hpp"
#include "base/fork_safe_list.hpp"

namespace softhca::preload::inheritance {

/// A CQ, QP or SRQ, and the program's struct for it.
struct Object {
  ObjectKind kind;
  std::uint32_t handle;
  std::uint64_t user_handle;
};
using Entry = ForkSafeList<Object>::Node;

Entry* add(const Object& object);
void remove(Entry* entry);
void after_fork_in_child();

/// Answers the command for an object that the daemon does not know as this process's.
Result<> destroy(const uverbs::Destroy& request, const uverbs::ResponseBuffer& response);

}  // namespace softhca::preload::inheritance
