// The send WQEs that only direct verbs post: changes to indirect keys, memcpy and masked atomics.
#pragma once

#include "model/mlx5/wqe_reader.hpp"

namespace softhca::model::mlx5 {

Access access_in(const KeyContext& key);

// False if the WQE is malformed. `modifier` is its control segment's.

bool read_key_change(WqeReader reader, transport::SendWqe& wqe);
bool read_copy(WqeReader reader, std::uint8_t modifier, transport::SendWqe& wqe);
/// The operands, which follow the remote segment.
bool read_masked_atomic(WqeReader& reader, std::uint8_t modifier, transport::SendWqe& wqe);

}  // namespace softhca::model::mlx5
