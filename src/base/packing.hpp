// Messages that are several plain structs in a row.
#pragma once

#include <algorithm>
#include <vector>

#include "base/bytes.hpp"

namespace softhca {

inline void append_bytes(Bytes& to, ByteView more) {
  to.insert(to.end(), more.begin(), more.end());
}

/// What follows a `Plain` at the start of `bytes`. Empty if they end inside it.
template <class Plain>
ByteView bytes_after(ByteView bytes) {
  return bytes.subspan(std::min(sizeof(Plain), bytes.size()));
}

/// Of a last one that is cut short, the rest is zero.
template <class Plain>
std::vector<Plain> load_all(ByteView bytes) {
  std::vector<Plain> all;
  for (; !bytes.empty(); bytes = bytes_after<Plain>(bytes))
    all.push_back(load_prefix<Plain>(bytes));
  return all;
}

}  // namespace softhca
