// Tensor cores truncate as they add, so a result shrinks: by 1.5 u for most data, by more for
// positive data, and not at all where every sum is exact. Products and convolutions take a census
// of their operands, estimate the loss from it, and add that back. docs/accuracy.md derives the
// estimate; shrinkage.cuh computes it.
#pragma once

#include <cstdint>

#include "core/device.h"

namespace sgemm {

constexpr float kUnitRoundoff = 0x1p-24f;
constexpr float kLossPerTruncation = 0.6f;  // in u

// How a kernel's sums truncate on one GPU. A step is the terms that its tensor cores add at once,
// and a chunk the steps between two rounded additions. The counts are powers of two.
struct Adder {
  unsigned step_shift;  // a step takes 4 << step_shift k
  unsigned chunk_steps;
  float own_loss, later_loss;  // in u: what a term loses in its own step, and in each follower
  float one_sign_loss;         // what more it loses in each follower, if all terms have one sign
  float crowding;  // one over the count of neighbours beside which a step is sure to truncate
  float tail = 0;  // the share of its loss that a term owes to each neighbour even then
  // Of a term in a long row without zeros, on average.
  float neighbours = step_k() - 1, followers = (chunk_steps - 1) * 0.5f;

  constexpr unsigned step_k() const { return 4 << step_shift; }
};

namespace fp16x3 {

inline Adder adder_of(const Device& device) {
  if (device.tensor_sums == TensorSums::kAmpere) {
    return {1, 8, 0.6f, 0.372f, 1.47f, 1 / 3.64f, 0.026f};
  }
  // Code for sm_75 has only instructions of 8 k, on a later GPU too.
  if (device.code_capability < 80) return {1, 8, 0.66f, 0.54f, 0.32f, 1 / 4.06f, 0.034f};
  return {2, 4, kLossPerTruncation, kLossPerTruncation, 0.9f, 1 / 7.7f};
}

}  // namespace fp16x3

// Of one row or column. Only integers, so the order in which threads merge theirs does not matter.
struct Census {
  unsigned nonzero = 0, negative = 0;  // among the entries that were counted
  unsigned bits = 0;                   // of all entries, ORed together
  unsigned first = ~0u, end = 0;       // where the nonzero entries lie, in eights of k
};

// What a census comes to: the share to add to a result. It is negated if the row's entries are
// short enough for the halves to hold them exactly.
struct Shrinkage {
  float signed_share;
};

}  // namespace sgemm
