// Each thread holds one row of the panel. In a step, every block offers its best row, and all then
// take the best offer as the pivot's row. So a column costs one exchange.
//
// Each step shifts the row by one register, as a part of its FMAs. The current column is then
// always the first, and the steps can be a loop. Finished entries go straight to memory.
#include "kit/warp_sum.cuh"
#include "linalg/team.cuh"

namespace sgemm::linalg {
namespace {

// A row's claim to be the pivot's.
struct alignas(8) Claim {
  unsigned size = 0;     // grows with the entry's magnitude, and is 0 if there is no row
  unsigned place = ~0u;  // where the swaps so far would have put the row
};

struct alignas(16) Offer {
  float entries[kLuPanel];
  Claim claim;
  int row;  // where it really is
};
constexpr int kOfferFloats = sizeof(Offer) / sizeof(float);
static_assert(kOfferFloats <= Exchange::kMostFloats);

struct Storage {
  Claim of_warp[kLuBlockRows / kSide];
  Exchange::Barriers barriers;
};

__device__ __forceinline__ bool beats(Claim a, Claim b) {
  return a.size > b.size || (a.size == b.size && a.place < b.place);
}

__device__ __forceinline__ Claim best_in_warp(Claim own) {
  const unsigned size = __reduce_max_sync(kAllLanes, own.size);
  return {size, __reduce_min_sync(kAllLanes, own.size == size ? own.place : ~0u)};
}

__device__ __forceinline__ const Offer& best_of(const Offer* offers, int count) {
  if (count == 1) return offers[0];
  Claim own = {};
  int index = 0;
#pragma unroll 1
  for (int i = lane_index(); i < count; i += kSide) {
    if (const Claim claim = offers[i].claim; beats(claim, own)) own = claim, index = i;
  }
  const unsigned place = best_in_warp(own).place;
  return offers[__reduce_max_sync(kAllLanes, own.place == place ? index : 0u)];
}

// Calls visit(first) for runs of four columns, at least for all those that are `left`.
template <class Visit>
__device__ __forceinline__ void for_each_run(int left, Visit visit) {
  constexpr int kGroup = 16;
#pragma unroll
  for (int group = 0; group < kLuPanel; group += kGroup) {
    if (group >= left) break;
#pragma unroll
    for (int first = group; first < group + kGroup; first += 4) visit(first);
  }
}

__global__ void __launch_bounds__(kLuBlockRows) factor_lu_panel(LuPanel p, Team team) {
  Storage& storage = dynamic_shared<Storage>();
  Exchange exchange(team, storage.barriers, team.rank() * kOfferFloats, kOfferFloats);
  const int lane = lane_index(), warp = warp_index(), warps = blockDim.x / kSide;
  const int cols = p.cols, row = team.rank() * blockDim.x + threadIdx.x;
  const Output panel = p.matrix.from(team.matrix(), p.first, p.first);
  int* const pivots = p.pivots.data + team.matrix() * p.pivots.batch_stride + p.first;
  bool is_candidate = row < p.rows - p.first;
  unsigned place = row;
  int first_zero = 0;

  wait_for_previous_kernel();
  let_next_kernel_start();
  float entries[kLuPanel] = {};
  along_row<kLuPanel>(panel.from(0, row, 0), is_candidate ? cols : 0,
                      [&](int j, float entry) { entries[j] = entry; });

  for (int k = 0; k < cols; ++k) {
    const int left = cols - k;
    const Claim own{is_candidate ? __float_as_uint(fabsf(entries[0])) + 1 : 0, place};
    storage.of_warp[warp] = best_in_warp(own);
    __syncthreads();
    const Claim best = best_in_warp(lane < warps ? storage.of_warp[lane] : Claim{});
    const bool offers = best.place == place;
    if (__any_sync(kAllLanes, offers)) {
      if (offers) {
        Offer& offer = *reinterpret_cast<Offer*>(exchange.own_part());
        for_each_run(left, [&](int j) {
          four_at(offer.entries[j]) = {entries[j], entries[j + 1], entries[j + 2], entries[j + 3]};
        });
        offer.claim = own, offer.row = row;
      }
      exchange.send();
    }
    const Offer& chosen = best_of(reinterpret_cast<const Offer*>(exchange.receive()), team.blocks);

    const float pivot = chosen.entries[0];
    const unsigned from = chosen.claim.place;
    is_candidate &= place != from;
    place = place == from ? k : place == k ? from : place;
    // A true division: the multiplier of an equal row is then exactly 1.
    const float multiplier = (is_candidate ? entries[0] : pivot) / (pivot == 0 ? 1 : pivot);
    for_each_run(left, [&](int first) {
      float four[4];
      read_runs<4>(four, &chosen.entries[first]);
#pragma unroll
      for (int j = max(first, 1); j < first + 4; ++j) {
        entries[j - 1] = fmaf(-multiplier, four[j - first], entries[j]);
      }
    });

    if (is_candidate) panel(row, k) = multiplier;
    if (chosen.row / kSide == row / kSide) {
#pragma unroll
      for (int j = 0; j < kLuPanel; j += kSide) {
        if (j + lane < left) panel(chosen.row, k + j + lane) = chosen.entries[j + lane];
      }
      if (lane == 0) pivots[k] = p.first + from + 1;
    }
    if (pivot == 0 && first_zero == 0) first_zero = p.first + k + 1;
  }
  if (row == 0 && p.info[team.matrix()] == 0) p.info[team.matrix()] = first_zero;
}

Team team_for(const LuPanel& p, const Device& device) {
  return Team::of(p.rows - p.first, kLuBlockRows, kOfferFloats, 0, device);
}

}  // namespace

size_t workspace_bytes(const LuPanel& p, const Device& device) {
  return team_for(p, device).mail_bytes(p.batch, device);
}

void launch_lu_panel(const LuPanel& p, const Context& context) {
  launch_teams<Storage>(factor_lu_panel, p, team_for(p, context.device), context);
}

}  // namespace sgemm::linalg
