// Exact tests for shared memory. torch's own give up on any tensor with gaps, and comparing address
// ranges would refuse the interleaved blocks of one matrix that a blocked factorisation multiplies.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "core/problem.h"

namespace sgemm {
namespace overlap_search {

struct Stride {
  int64_t bytes, most_steps;
};

// Whether steps along `strides`, which descend, can come within `slack` bytes short of `distance`.
// Views that slicing makes take a few tries; the answer is yes if `tries` run out.
inline bool can_cover(int64_t distance, c10::ArrayRef<Stride> strides, int64_t slack,
                      int64_t& tries) {
  if (strides.empty()) return distance <= slack;
  int64_t rest = slack;
  for (const Stride& stride : strides.slice(1)) rest += stride.bytes * stride.most_steps;
  const auto [bytes, most_steps] = strides.front();
  const int64_t fewest = distance > rest ? ceil_div(distance - rest, bytes) : 0;
  for (int64_t steps = std::min(distance / bytes, most_steps); steps >= fewest; --steps) {
    if (--tries < 0 || can_cover(distance - steps * bytes, strides.slice(1), slack, tries)) {
      return true;
    }
  }
  return false;
}

}  // namespace overlap_search

// A lazy clone has its source's addresses until it is written to, so an output gets its own first.
inline void stop_sharing(const at::Tensor& out) { out.mutable_data_ptr(); }

// Walking forward from x's first byte and backward from y's last, the two meet if steps along their
// dimensions add up to the distance between those bytes.
inline bool overlap(const at::Tensor& x, const at::Tensor& y) {
  using overlap_search::Stride;
  if (x.numel() == 0 || y.numel() == 0) return false;
  const auto address = [](const at::Tensor& t) {
    return reinterpret_cast<int64_t>(t.const_data_ptr());
  };
  int64_t distance = address(y) + y.element_size() - 1 - address(x);
  for (int64_t dim = 0; dim < y.dim(); ++dim) {
    distance += (y.size(dim) - 1) * y.stride(dim) * y.element_size();
  }
  if (distance < 0) return false;

  c10::SmallVector<Stride, 8> strides;
  for (const at::Tensor* t : {&x, &y}) {
    for (int64_t dim = 0; dim < t->dim(); ++dim) {
      const Stride stride{t->stride(dim) * t->element_size(), t->size(dim) - 1};
      if (stride.bytes == 0 || stride.most_steps == 0) continue;
      const auto place = std::find_if(strides.begin(), strides.end(),
                                      [&](const Stride& s) { return s.bytes <= stride.bytes; });
      if (place != strides.end() && place->bytes == stride.bytes) {
        place->most_steps += stride.most_steps;
      } else {
        strides.insert(place, stride);
      }
    }
  }
  int64_t tries = 1 << 24;
  return can_cover(distance, strides, x.element_size() + y.element_size() - 2, tries);
}

// Two indices of one address differ along some dimension, and still collide when shifted so that
// the lesser is 0 there.
inline bool overlaps_itself(const at::Tensor& x) {
  if (x.is_non_overlapping_and_dense()) return false;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (overlap(x.slice(dim, 0, 1), x.slice(dim, 1))) return true;
  }
  return false;
}

}  // namespace sgemm
