// Feeds a FedTile with a patch of a convolution, straight from the user's tensors.
//
// An absent factor, such as padding, is copied as zero. That would turn Inf into NaN, and spread
// NaN to results that do not read it, so a stage that holds either is multiplied here, term by
// term.
#pragma once

#include "conv/products.cuh"
#include "kit/halves/repair.cuh"
#include "kit/mma/fed_tile.cuh"

namespace sgemm::conv {

constexpr int kPatchWarps = Warpgroup::kThreads / 32;

// In shared memory. Each warp copies a quarter of the lines, and works out their places itself.
template <class PatchTile>
struct GatherRoom {
  // One Place for each lane, which two loads fetch.
  struct Table {
    uint4 most[32];
    unsigned last[32];

    __device__ __forceinline__ void set(const Place& x) {
      const uint64_t bytes = x.offset * sizeof(float);
      most[threadIdx.x % 32] = {unsigned(bytes), unsigned(bytes >> 32), x.at[0], x.at[1]};
      last[threadIdx.x % 32] = x.at[2];
    }
    // Its offset counts bytes.
    __device__ __forceinline__ Place operator[](int i) const {
      const uint4 x = most[i];
      return {int64_t(uint64_t{x.y} << 32 | x.x), {x.z, x.w, last[i]}, 0};
    }
  };
  struct Places {
    Table rows, cols, terms_in_a, terms_in_b;
  } of_warps[kPatchWarps];
  unsigned present[PatchTile::kStages]
                  [PatchTile::kThreads];  // a bit for each factor that a thread has copied
};

// The block is one warpgroup. matters(row, col) says whether a result is wanted.
template <class PatchTile, class Product, class Matters>
class Gather {
  static_assert(PatchTile::kRows == kPatchRows && 2 * PatchTile::kDepth == kStepK);
  using Room = GatherRoom<PatchTile>;

 public:
  __device__ __forceinline__ Gather(Room& room, const Product& product, const TileCorner& at,
                                    int first_row, Matters matters)
      : room_(room),
        places_(room.of_warps[warp()]),
        product_(product),
        at_(at),
        first_row_(first_row),
        matters_(matters) {}

  __device__ __forceinline__ unsigned stages() const { return 2 * at_.k_count; }

  // The places of a step serve both its stages.
  __device__ __forceinline__ void begin_stage() {
    if (copied_ % 2) return;
    const unsigned step = copied_ / 2, lane = threadIdx.x % 32;
    __syncwarp();
    if (Product::kLinesMove || step == 0) {
      places_.rows.set(product_.row_in_a(at_, first_row_ + kOwnRows * warp() + lane, step));
      places_.cols.set(product_.col_in_b(at_, kOwnCols * warp() + lane, step));
    }
    places_.terms_in_a.set(product_.term_in_a(at_, step * kStepK + lane));
    places_.terms_in_b.set(product_.term_in_b(at_, step * kStepK + lane, kOwnCols * warp()));
    __syncwarp();
  }

  __device__ __forceinline__ void copy(float* stage, int part) {
    static_assert(kRuns + 1 == PatchTile::kParts);
    if (part < kRuns) return copy_run(stage, part);
    room_.present[copied_++ % PatchTile::kStages][threadIdx.x] = present_;
  }

  __device__ __forceinline__ bool hand_over(float* stage, PatchTile& block) {
    const unsigned slot = landed_++ % PatchTile::kStages;
    float probe = 0;
    for_each_factor([&](int, int i) { probe = fmaf(stage[i], 0, probe); });
    if (__builtin_expect(!__syncthreads_or(probe != 0), true)) return true;

    const unsigned present = room_.present[slot][threadIdx.x];
    for_each_factor([&](int index, int i) {
      stage[i] = present >> index & 1 ? stage[i] + 0.f : __uint_as_float(kAbsent);
    });
    __syncthreads();
#pragma unroll 1
    for (const float* a = stage; a < stage + kDepth * kPitch; a += kPitch) {
      block.for_each_sum([&](auto& sum, int row, int col) {
        const float x = a[row], y = a[kPatchRows + col];
        if (__float_as_uint(x) != kAbsent && __float_as_uint(y) != kAbsent)
          sum += decltype(+sum){x} * y;
      });
    }
    __syncthreads();
    for_each_factor([&](int, int i) { stage[i] = 0; });
    bool has_number = false;  // NaN is final
    block.for_each_sum(
        [&](auto sum, int row, int col) { has_number |= (sum == sum) & matters_(row, col); });
    return __syncthreads_or(has_number);
  }

 private:
  static constexpr int kDepth = PatchTile::kDepth, kPitch = PatchTile::kPitch;
  static constexpr unsigned kAbsent = 0x80000000;  // -0, since a zero that is there becomes +0
  static constexpr int kOwnRows = kPatchRows / kPatchWarps, kOwnCols = kTile / kPatchWarps;
  // A warp copies one run of A's lines and two of B's, in 8 terms of 4 lines at a time. That suits
  // a tensor that lies either way.
  static constexpr int kRunLines = kOwnRows, kRuns = 1 + kOwnCols / kRunLines;
  static constexpr int kCopiesInRun = kRunLines * kDepth / 32;

  static __device__ __forceinline__ int warp() { return threadIdx.x / 32; }

  // Of a thread's copy in a run.
  static __device__ __forceinline__ int line_of(int copy) {
    return copy / 2 * 4 + threadIdx.x % 32 / 8;
  }
  static __device__ __forceinline__ int term_of(int copy) { return copy % 2 * 8 + threadIdx.x % 8; }
  static __device__ __forceinline__ int place_in_stage(int run, int copy) {
    const int first =
        run == 0 ? kOwnRows * warp() : kPatchRows + kOwnCols * warp() + (run - 1) * kRunLines;
    return term_of(copy) * kPitch + first + line_of(copy);
  }

  __device__ __forceinline__ void copy_run(float* stage, int run) {
    const Matrix& from = run == 0 ? product_.tensor_a() : product_.tensor_b();
    // All are read first, since no read would pass a copy.
    Place lines[kCopiesInRun / 2], terms[2];
#pragma unroll
    for (int i = 0; i < kCopiesInRun / 2; ++i)
      lines[i] = run == 0 ? places_.rows[line_of(2 * i)]
                          : places_.cols[(run - 1) * kRunLines + line_of(2 * i)];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      terms[i] =
          (run == 0 ? places_.terms_in_a : places_.terms_in_b)[copied_ % 2 * kDepth + term_of(i)];
      if (copied_ >= stages()) terms[i].at[0] = kNowhere;
    }
    const char* start = reinterpret_cast<const char*>(from.of_group(at_.matrix));
    if (run == 0) present_ = 0;
#pragma unroll
    for (int copy = 0; copy < kCopiesInRun; ++copy) {
      const Place &line = lines[copy / 2], &term = terms[copy % 2];
      const bool is_present = from.bounds.hold(line, term);
      copy_async<1>(stage + place_in_stage(run, copy),
                    reinterpret_cast<const float*>(start + term.offset + line.offset), is_present);
      if (is_present) present_ |= 1u << (run * kCopiesInRun + copy);
    }
  }

  // Calls visit(its bit in present_, its place in the stage) for each that this thread copies.
  template <class Visit>
  static __device__ __forceinline__ void for_each_factor(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRuns * kCopiesInRun; ++i)
      visit(i, place_in_stage(i / kCopiesInRun, i % kCopiesInRun));
  }

  Room& room_;
  typename Room::Places& places_;
  const Product& product_;
  const TileCorner& at_;
  const int first_row_;
  const Matters matters_;
  unsigned copied_ = 0, landed_ = 0, present_ = 0;  // the first two count stages
};

}  // namespace sgemm::conv
