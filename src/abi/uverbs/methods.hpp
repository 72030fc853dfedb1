// The ioctl encoding of uverbs commands. A message points into the program's memory, so the preload
// library first gathers it into one piece, and afterwards scatters the response over its outputs.
#pragma once

#include "abi/uverbs/requests.hpp"

namespace softhca::uverbs {

/// The most that a method's inputs may come to, and the most of its response that is filled.
inline constexpr std::size_t max_method_size = 16 * std::size_t{1024};

/// A method that every driver has, and that stands for a `Request`.
struct CoreMethod {
  adapter::Method method;
  Result<Request> (*parse)(const adapter::Arguments& in);
};

std::span<const CoreMethod> core_methods();

/// From a message in this process. Refuses with EPROTONOSUPPORT if the method, or an attribute that
/// the caller insists on, is unknown: libibverbs then uses `write`, if it can.
Result<Bytes> gather(const void* message, const adapter::Model& model);
/// `response` has the sizes of the command's ResponseBuffer.
void scatter(const Command& command, ByteView response, void* message);
/// The errno of a call that has failed. A firmware's refusal also goes into its answer.
int scatter_refusal(const Command& command, const Reason& reason, void* message);

/// Of what `gather` has given, even if that is cut short. Null for a `write`.
const adapter::Method* method_of(ByteView encoded, const adapter::Model& model);
/// The function of libibverbs that a `write` is from.
std::string_view verb_of(ByteView written);
/// Either encoding. A method's response has no address yet.
Result<Command> decode(ByteView encoded, const adapter::Model& model);

}  // namespace softhca::uverbs
