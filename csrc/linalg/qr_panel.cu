// Each warp holds one or two runs of 32 rows of the panel, and each lane one column of them.
//
// Let x be the current column below the diagonal. One exchange sums x's products with all the
// columns. That with itself gives the reflector, those with later columns their update, and those
// with earlier ones a row of the triangle. v is x times a factor, which is applied at the very end.
#include "linalg/team.cuh"

namespace sgemm::linalg {
namespace {

static_assert(kQrPanel == kSide);
constexpr int kMostRuns = 2, kMostWarps = kQrBlockRows / kMostRuns / kSide;

// Columns are scaled to entries near 1, so nothing overflows. But elimination may leave so little
// of one that its squares underflow. Two boosts cure that for any x but zero.
constexpr float kLeastSquares = 0x1p-76f, kBoost = 0x1p56f;
constexpr int kMostBoosts = 2;

using Run = float[kSide];

struct Storage {
  alignas(16) float x[kQrBlockRows];
  float of_warp[kMostWarps][kSide];
  float factors[kSide];  // of x, in what it adds to each later column, and in v
  bool needs_boost;
  Exchange::Barriers barriers;
};

// Among the lanes of a warp.
__device__ __forceinline__ void transpose(Run& values) {
#pragma unroll
  for (int bit = 1; bit < kSide; bit *= 2) {
    const bool is_high = lane_index() & bit;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (i & bit) continue;
      const float other =
          __shfl_xor_sync(kAllLanes, either(is_high, values[i], values[i + bit]), bit);
      values[i] = is_high ? other : values[i];
      values[i + bit] = is_high ? values[i + bit] : other;
    }
  }
}

// Of this lane's entries in `count` rows. Four chains are quicker than one, and round less.
template <class Combine>
__device__ __forceinline__ float total_of(const float* rows, int count, Combine combine) {
  float parts[4] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = first + i < count ? rows[(first + i) * kSide + lane_index()] : 0;
      parts[i % 4] = combine(parts[i % 4], value);
    }
  }
  return combine(combine(parts[0], parts[1]), combine(parts[2], parts[3]));
}

struct Totals {
  float below, top;  // over all the rows; and the first warp's `top`
};

// Only the first warp of each block gets them, unless they are `for_all`.
template <class Combine>
__device__ __forceinline__ Totals gather(float part, float top, bool for_all, Combine combine,
                                         Storage& storage, const Team& team, Exchange& exchange) {
  const int lane = lane_index(), warp = warp_index();
  storage.of_warp[warp][lane] = part;
  __syncthreads();
  if (warp == 0) {
    float* own = exchange.own_part() + lane;
    if (team.rank() == 0) *own = top, own += kSide;
    *own = total_of(storage.of_warp[0], blockDim.x / kSide, combine);
    exchange.send();
  }
  const float* rows = exchange.receive();
  if (warp > 0 && !for_all) return {};
  return {total_of(rows + kSide, team.blocks, combine), rows[lane]};
}

// As LAPACK's larfg: it takes (alpha, x) to (beta, 0), and its v is (1, factor x).
struct Reflector {
  float beta, tau, factor;
};

__device__ __forceinline__ Reflector reflector_of(float alpha, float squares) {
  // Only a boost can make alpha so large, and x is then far too small to count.
  const float size = fabsf(alpha);
  const bool dwarfs_x = size > 0x1p50f;
  const Root root = root_of(fmaf(alpha, alpha, squares));
  const float norm = dwarfs_x ? size : root.value, rough = __fdividef(1, size + norm);
  const float factor = fmaf(fmaf(-(size + norm), rough, 1), rough, rough);
  if (squares == 0) return {alpha, 0, 0};
  return {-copysignf(norm, alpha), dwarfs_x ? 2 : fmaf(size, root.reciprocal, 1),
          copysignf(factor, alpha)};
}

// a times b, which is a power of two only if that is exact. A factor of -1 would cancel a copy of a
// column to zeros. LAPACK leaves rounding errors there, and programs divide by them.
__device__ __forceinline__ float uncancelling_product(float a, float b) {
  const float product = a * b;
  const unsigned bits = __float_as_uint(product);
  return __uint_as_float(bits | (bits << 9 == 0 && fabsf(fmaf(a, b, -product)) > 0));
}

// What lies above the panel is final.
__device__ __forceinline__ void move_to_r(const QrPanel& p, const Team& team) {
  const int threads = team.blocks * blockDim.x;
  for (int row = team.rank() * blockDim.x + threadIdx.x; row < p.first; row += threads) {
    const Output from = p.matrix.from(team.matrix(), row, p.first);
    Run values;
    along_row<kSide>(from, p.cols, [&](int j, float& entry) { values[j] = entry; });
    along_row<kSide>(p.r.from(team.matrix(), row, p.first), p.cols,
                     [&](int j, float& entry) { entry = values[j]; });
    along_row<kSide>(from, p.cols, [&](int, float& entry) { entry = 0; });
  }
}

// values[index], by a tree of selections that keeps them in registers.
template <int kCount>
__device__ __forceinline__ float pick(const float* values, int index) {
  if constexpr (kCount == 1) {
    return *values;
  } else {
    constexpr int kHalf = kCount / 2;
    return either(index & kHalf, pick<kHalf>(values + kHalf, index), pick<kHalf>(values, index));
  }
}

// A lane's part of its column.
template <int kRuns>
struct Column {
  Run runs[kRuns] = {};

  // Calls visit(i, entry).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRuns * kSide; ++i) visit(i, runs[i / kSide][i % kSide]);
  }
  // Calls visit(i, entry, x[i]).
  template <class Visit>
  __device__ __forceinline__ void beside(const float* x, Visit visit) {
    float four[4];
    for_each([&](int i, float& entry) {
      if (i % 4 == 0) read_runs<4>(four, x + i);
      visit(i, entry, four[i % 4]);
    });
  }
  __device__ __forceinline__ void scale(float factor) {
    for_each([&](int, float& entry) { entry *= factor; });
  }
  __device__ __forceinline__ void write(float* x) {
    for_each([&](int i, float& entry) {
      if (i % 4 == 0) four_at(x[i]) = {entry, (&entry)[1], (&entry)[2], (&entry)[3]};
    });
  }
};

template <int kRuns>
__global__ void __launch_bounds__(kMostWarps* kSide) factor_qr_panel(QrPanel p, Team team) {
  Storage& storage = dynamic_shared<Storage>();
  const int rank = team.rank(), lane = lane_index(), warp = warp_index(), cols = p.cols;
  Exchange exchange(team, storage.barriers, rank ? (rank + 1) * kSide : 0,
                    rank ? kSide : 2 * kSide);
  const int first_row = (rank * blockDim.x + warp * kSide) * kRuns, matrix = team.matrix();
  const bool has_diagonal = first_row == 0;
  float* const x = storage.x + warp * kRuns * kSide;
  // In memory, the lanes lie down the rows.
  const auto in_memory = [&](int row, auto visit) {
    along_row<kSide>(p.matrix.from(matrix, p.first + row, p.first),
                     p.first + row < p.rows ? cols : 0, visit);
  };

  wait_for_previous_kernel();
  let_next_kernel_start();
  Column<kRuns> column;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    in_memory(first_row + run * kSide + lane,
              [&](int j, float& entry) { column.runs[run][j] = entry; });
    transpose(column.runs[run]);
  }

  const auto larger = [](float a, float b) { return fmaxf(a, fabsf(b)); };
  float largest = 0;
  column.for_each([&](int, float entry) { largest = larger(largest, entry); });
  largest = gather(largest, 0, true, larger, storage, team, exchange).below;
  const int exponent = min(max(__float_as_int(largest) >> 23, 1), 253);
  const float unit = __int_as_float(exponent << 23);
  column.scale(__int_as_float((254 - exponent) << 23));

  Reflector own{};  // of this lane's column; only the first warp knows more than its factor
  float* in_r = &p.r.from(matrix, p.first, p.first)(0, lane);
  float* in_triangle = &p.triangle.from(matrix, 0, 0)(0, lane);
  for (int k = 0, boosts = 0; k < cols;) {
    if (lane == k) column.write(x);
    __syncwarp();
    float top = 0;  // row k
    if (has_diagonal) {
      if (lane <= k) x[lane] = 0;
      top = pick<kSide>(column.runs[0], k);
      __syncwarp();
    }
    float parts[4] = {};
    column.beside(
        x, [&](int i, float entry, float of_x) { parts[i % 4] = fmaf(of_x, entry, parts[i % 4]); });
    const Totals sums = gather((parts[0] + parts[1]) + (parts[2] + parts[3]), top, false,
                               [](float a, float b) { return a + b; }, storage, team, exchange);

    Reflector h;
    float with_v;  // the product of this lane's column with v
    if (warp == 0) {
      const float squares = __shfl_sync(kAllLanes, sums.below, k);
      h = reflector_of(__shfl_sync(kAllLanes, sums.top, k), squares);
      with_v = fmaf(sums.below, h.factor, sums.top);
      storage.factors[lane] =
          lane == k ? h.factor : uncancelling_product(-h.tau * with_v, h.factor);
      if (lane == 0) storage.needs_boost = squares < kLeastSquares && boosts < kMostBoosts;
    }
    __syncthreads();
    if (storage.needs_boost) {
      if (lane == k) column.scale(kBoost);
      ++boosts;
      continue;
    }

    const float factor = storage.factors[lane];
    if (lane == k) own.factor = factor;
    if (lane > k) {
      column.beside(x, [&](int, float& entry, float of_x) { entry = fmaf(factor, of_x, entry); });
    }
    __syncwarp();
    if (has_diagonal) {
      const float unboost = boosts == 0 ? 1 : boosts == 1 ? 1 / kBoost : 1 / kBoost / kBoost;
      if (lane == k) own.beta = h.beta * unboost, own.tau = h.tau;
      if (lane > k && lane < cols) *in_r = fmaf(-h.tau, with_v, top) * unit;
      if (lane < cols) *in_triangle = lane < k ? with_v * own.factor : 0;
      in_r += p.r.row_stride, in_triangle += p.triangle.row_stride;
    }
    ++k, boosts = 0;
  }

  if (has_diagonal && lane < cols) {
    p.taus.from(matrix, 0, p.first)(0, lane) = own.tau;
    p.triangle.from(matrix, 0, 0)(lane, lane) = 1 / own.tau;
    p.r.from(matrix, p.first, p.first)(lane, lane) = own.beta * unit;
  }
  column.scale(own.factor);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    transpose(column.runs[run]);
    const int row = uniform(first_row) + run * kSide + lane;  // see uniform() on addresses
    in_memory(row, [&](int j, float& entry) { entry = row > j ? column.runs[run][j] : row == j; });
  }
  move_to_r(p, team);
}

// The first block also sends the current row.
Team team_for(const QrPanel& p, const Device& device) {
  return Team::of(p.rows - p.first, kQrBlockRows, kSide, kSide, device);
}

}  // namespace

size_t workspace_bytes(const QrPanel& p, const Device& device) {
  return team_for(p, device).mail_bytes(p.batch, device);
}

void launch_qr_panel(const QrPanel& p, const Context& context) {
  Team team = team_for(p, context.device);
  const int runs = team.threads > kMostWarps * kSide ? kMostRuns : 1;
  team.threads = round_up(team.threads / runs, kSide);
  launch_teams<Storage>(runs == 1 ? factor_qr_panel<1> : factor_qr_panel<kMostRuns>, p, team,
                        context);
}

}  // namespace sgemm::linalg
