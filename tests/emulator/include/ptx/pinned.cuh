#pragma once

namespace sgemm {

inline int pinned(int value) { return value; }

template <class Storage>
Storage& pinned_shared(Storage& shared) {
  return shared;
}

}  // namespace sgemm
