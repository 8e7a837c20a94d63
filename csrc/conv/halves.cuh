// What the split passes leave in the workspace for the multiplication.
#pragma once

#include "conv/matrix.cuh"
#include "gemm/fp16x3/arithmetic.cuh"

namespace sgemm::conv {

using fp16x3::EightHalves;
using fp16x3::kStepK;
using fp16x3::kTile;
using fp16x3::Scale;

// Eight rows by a step of k. Any 16 of them in a row are a plane of a slab, as wgmma reads it.
struct EightRows {
  EightHalves core_matrices[fp16x3::Slab::kPieces][8];
};

// A run of rows in one step.
struct Planes {
  EightRows *high, *low;

  __device__ __forceinline__ void write(const fp16x3::Octet& octet, RowScaling scaled, int row,
                                        int piece) const {
    write_halves(octet, scaled, high[row / 8].core_matrices[piece][row % 8],
                 low[row / 8].core_matrices[piece][row % 8]);
  }
};

// An operand of groups x steps x rows.
class Halves {
 public:
  Halves(int64_t groups, int64_t steps, int64_t rows, Arena& arena)
      : steps_(steps),
        eights_(rows / 8),
        all_{arena.take<EightRows>(groups * steps * eights_),
             arena.take<EightRows>(groups * steps * eights_)} {}

  __device__ __forceinline__ Planes from(unsigned group, unsigned step, unsigned eight) const {
    const int64_t index = (int64_t{group} * steps_ + step) * eights_ + eight;
    return {all_.high + index, all_.low + index};
  }

 private:
  unsigned steps_, eights_;
  Planes all_;
};

// Of entries that share a scale.
struct alignas(8) Note {
  unsigned largest;  // the bits of the largest finite magnitude
  unsigned tiny;     // how many lose bits

  __device__ __forceinline__ Scale scale() const {
    const RowScaling scaled(largest);
    return {scaled.first_inverse(), scaled.second_inverse(), fp16x3::floor_of(largest, tiny)};
  }
};

// The same number of notes for each group.
class Notes {
 public:
  Notes(int64_t groups, int64_t count, Arena& arena)
      : count_(count), notes_(arena.take<Note>(groups * count)) {}

  __device__ __forceinline__ Note& at(unsigned group, unsigned index) const {
    return notes_[int64_t{group} * count_ + index];
  }

 private:
  unsigned count_;
  Note* notes_;
};

// A census of a whole operand, where a product takes one of each row.
struct Tally {
  unsigned entries, nonzero, negative, bits;
  // An instruction that adds only zeros truncates nothing, and padding makes many such. So for the
  // weights, `entries` leaves those out, and this counts their pairs with the others in a chunk.
  unsigned spared;

  __device__ __forceinline__ float per_entry() const { return __fdividef(1, max(entries, 1u)); }

  // That of a long row with the same shares of each sign, and a zero wherever either operand would
  // have one by chance.
  __device__ __forceinline__ Shrinkage shrinkage(const Tally& other) const {
    constexpr int kLength = 1024;
    const DenseRow dense(kLength, fp16x3::kSummation);
    const float share = dense.counted * per_entry() * (other.nonzero * other.per_entry());
    const Census census{static_cast<unsigned>(fmaf(nonzero, share, 0.5f)),
                        static_cast<unsigned>(fmaf(negative, share, 0.5f)), bits, 0, kLength / 8};
    const float lost_followers = 0.5f * spared * fp16x3::kSummation.instruction_k * per_entry();
    const float loss = estimate_loss(census, fp16x3::kSummation, dense) *
                       (1 - __fdividef(lost_followers, 1 + dense.followers));
    return shrinkage_of(census, loss * (kUnitRoundoff * kLowScale));
  }
};

// The line of points is cut into segments, which lie side by side in the halves. A shift then moves
// every segment by whole core matrices, so a shifted operand is still one run of memory.
struct Segments {
  unsigned length;
  unsigned slots;  // for each: its own points, and those that shifts reach
  unsigned lead;   // how many of those come before its own

  // It wraps where it is negative.
  __device__ __forceinline__ unsigned point(unsigned segment, unsigned slot) const {
    return segment * length + slot - lead;
  }
};

}  // namespace sgemm::conv
