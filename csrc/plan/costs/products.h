// Predicts how long one launch of a product kernel takes.
#pragma once

#include "plan/costs/model.h"
#include "plan/kernel_table.h"

namespace sgemm {

// A step is one tile.k of a block's loop over K.
enum Amount {
  // These have a weight for each variant.
  kLaunch,
  kSteps,        // of all blocks on the busiest SM, padding included
  kTiles,        // the results of those blocks, padding included
  kSerialSteps,  // of one block from each wave
  // These have one for each CostFamily.
  kUnpaddedSteps,
  kNarrowLoads,  // those that move single floats, on the busiest SM
  kNarrowStores,
  kColumnStores,  // into a D that is not row-major
  kNarrowStoreCode,
  kSerialLoads,
  kSerialNarrowLoads,
  kOperandBytes,
  kRereadBytes,  // all that blocks load, mostly from L2
  kUnalignedBytes,
  kOperandRuns,  // stretches of memory: short ones waste most of a cache line
  kResultRuns,
  kReadsOfOneLine,  // every block may want the same few lines of L2, and must wait its turn
  // These have one for all.
  kPreparedBytes,  // that a pass of their own reads and writes first
  kUnalignedResultBytes,
  kSumLaunch,  // split-K's second kernel
  kSummedBytes,
  kSummedColumnBytes,
  kSerialSums,
};

// Float32 FLOP/s, if every product that the arithmetic needs ran at its peak.
double peak_flops(Arithmetic arithmetic, const Device& device);

const Model& model_of(const Variant& variant);

// What a kernel that prepares its operands must do about B.
// A prepared one is checked, but not one that the first part of a cut product has left.
enum class OfB { kSplit, kPrepared, kLeft, kIsA };

// One variant's model, on one GPU.
class CostModel {
 public:
  CostModel(const Kernel& kernel, const Variant& variant, const Device& device);

  // `whole` is already transposed, if the plan says so.
  Amounts amounts(const Problem& whole, Slices slices, OfB of_b) const;

  double seconds(const Amounts& amounts) const { return model_.seconds(amounts, weights_); }

  // No slicing of the problem is faster than this, which takes far less to work out.
  double least_seconds(const Problem& problem) const;

 private:
  const Kernel& kernel_;
  const Variant& variant_;
  const Device& device_;
  const Model& model_;
  const Amounts& weights_;
  double step_seconds_;  // with an SM to itself, at the peak
};

}  // namespace sgemm
