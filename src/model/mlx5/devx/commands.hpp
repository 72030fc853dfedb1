// DEVX: firmware commands that a program gives itself. They make and change the same objects as
// verbs do, but name them by number, and their rings by an offset in registered user memory.
#pragma once

#include "adapter/methods.hpp"
#include "adapter/queue_pair.hpp"
#include "model/mlx5/devx/layouts.hpp"

namespace softhca::model::mlx5::devx {

/// A umem. Its handle is its id.
class UserMemory : public adapter::Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::user_memory;
  explicit UserMemory(adapter::Context& context) : Object(context, object_kind) {}

  Result<> create(memory::AddressRange bytes) {
    range = bytes;
    return {};
  }

  memory::AddressRange range;
};

/// What a command has made. That goes with it, unless the context has closed it already.
class Object : public adapter::Object {
 public:
  static constexpr ObjectKind object_kind = ObjectKind::firmware_object;
  explicit Object(adapter::Context& context) : adapter::Object(context, object_kind) {}
  ~Object() override;

  /// Gives the new object's number in `answer`.
  Result<> create(adapter::MethodCall& call, Fields command, const Answer& answer);
  /// Null if it is of another kind.
  [[nodiscard]] adapter::Object* inner(ObjectKind kind) const;
  [[nodiscard]] const adapter::Object* source_of_events() const { return inner(inner_kind_); }

 private:
  Result<> retire() override;

  // These give the number.
  Result<std::uint32_t> create_by_opcode(adapter::MethodCall& call, Fields command);
  Result<std::uint32_t> create_cq(adapter::MethodCall& call, Fields command);
  Result<std::uint32_t> create_srq(Fields command);
  Result<std::uint32_t> create_qp(Fields command);
  Result<std::uint32_t> create_dc_target(Fields command);
  Result<std::uint32_t> create_key(Fields command);
  Result<std::uint32_t> reserve_qp_numbers(Fields command);

  template <class Kind, class... Arguments>
  Result<Kind*> make(Arguments&&... arguments);
  /// Keeps what it finds from being deregistered.
  adapter::FindMemory user_memory();

  ObjectKind inner_kind_{};
  adapter::Handle inner_handle_{};
  std::vector<adapter::Use<UserMemory>> memory_;
  std::uint32_t first_reserved_ = 0, reserved_ = 0;
};

/// The rings that a creation names, which the program has to get ready.
Result<std::vector<adapter::Ring>> rings_in(Fields command, const adapter::FindMemory& find);

/// One that concerns no object.
Result<> query(adapter::Adapter& adapter, Fields command, const Answer& answer);

bool modifies_qp(Fields command);
Result<> modify_qp(adapter::QueuePair& qp, Fields command);
void query_qp(const adapter::QueuePair& qp, const Answer& answer);
/// From RESET to RTR.
Result<> start_dc_target(adapter::QueuePair& qp, Fields context);

Access remote_access_in(Fields context, Field reads, Field writes, Field atomics);
tl::unexpected<Reason> refuse_opcode(Fields command);

extern const adapter::Firmware firmware;

}  // namespace softhca::model::mlx5::devx
