// Each thread holds one row of the panel. In a step, every block offers its best row, and all then
// take the best offer as the pivot's row. So a column costs one exchange.
//
// Each step shifts the row by one register, as a part of its FMAs. The current column is then
// always the first, and the steps can be a loop. Entries of L go straight to memory. A pivot's row
// is a row of U, and waits in its registers until the end.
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
};
constexpr int kOfferFloats = sizeof(Offer) / sizeof(float);
static_assert(kOfferFloats <= Exchange::kMostFloats);

struct Storage {
  Claim of_warp[2][kLuBlockRows / kSide];  // in even and odd steps
  Exchange::Barriers barriers;
};

__device__ __forceinline__ bool beats(Claim a, Claim b) {
  return a.size > b.size || (a.size == b.size && a.place < b.place);
}

// A bit for the lane with the best claim. Ties are rare, so they take a branch.
__device__ __forceinline__ unsigned best_lane(Claim own) {
  const bool is_largest = own.size == __reduce_max_sync(kAllLanes, own.size);
  const unsigned lanes = __ballot_sync(kAllLanes, is_largest);
  if ((lanes & (lanes - 1)) == 0) return lanes;
  return __ballot_sync(kAllLanes,
                       own.place == __reduce_min_sync(kAllLanes, is_largest ? own.place : ~0u));
}

__device__ __forceinline__ const Offer& best_of(const Offer* offers, int count) {
  if (count == 1) return offers[0];
  int index = lane_index();
  Claim own = index < count ? offers[index].claim : Claim{};
  if (count <= kSide) return offers[31 - __clz(best_lane(own))];
#pragma unroll 1
  for (int i = index + kSide; i < count; i += kSide) {
    if (const Claim claim = offers[i].claim; beats(claim, own)) own = claim, index = i;
  }
  return offers[__shfl_sync(kAllLanes, index, 31 - __clz(best_lane(own)))];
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
  bool is_candidate = row < p.rows - p.first;
  unsigned place = row;
  int own_step = cols;  // in which this row became the pivot's
  int first_zero = 0;

  wait_for_previous_kernel();
  let_next_kernel_start();
  float entries[kLuPanel] = {};
  Output rest = panel.from(0, row, 0);  // of this row, what is not yet stored
  along_row<kLuPanel>(rest, is_candidate ? cols : 0,
                      [&](int j, float entry) { entries[j] = entry; });

  for (int k = 0; k < cols; ++k) {
    const int left = cols - k;
    // Rows that are out need places of their own, to break their ties.
    const Claim own = is_candidate ? Claim{__float_as_uint(fabsf(entries[0])) + 1, place}
                                   : Claim{0, ~threadIdx.x};
    const bool leads_warp = best_lane(own) >> lane & 1;
    Claim* const of_warp = storage.of_warp[k % 2];
    if (leads_warp) of_warp[warp] = own;
    __syncthreads();
    if (!__any_sync(kAllLanes, lane < warps && beats(of_warp[lane], of_warp[warp]))) {
      if (leads_warp) {
        Offer& offer = *reinterpret_cast<Offer*>(exchange.own_part());
        for_each_run(left, [&](int j) {
          four_at(offer.entries[j]) = {entries[j], entries[j + 1], entries[j + 2], entries[j + 3]};
        });
        offer.claim = own;
      }
      exchange.send();
    }
    const Offer& chosen = best_of(reinterpret_cast<const Offer*>(exchange.receive()), team.blocks);

    const float pivot = chosen.entries[0];
    const unsigned from = chosen.claim.place;
    if (pivot == 0 && first_zero == 0) first_zero = k + 1;
    if (is_candidate && place == from) is_candidate = false, own_step = k;
    if (!is_candidate) continue;
    if (place == k) place = from;
    // A true division: the multiplier of an equal row is then exactly 1.
    const float multiplier = entries[0] / (pivot == 0 ? 1 : pivot);
    for_each_run(left, [&](int first) {
      float four[4];
      read_runs<4>(four, &chosen.entries[first]);
#pragma unroll
      for (int j = max(first, 1); j < first + 4; ++j) {
        entries[j - 1] = fmaf(-multiplier, four[j - first], entries[j]);
      }
    });
    *rest.data = multiplier;
    rest.data += rest.col_stride;
  }

  if (own_step < cols) {
    along_row<kLuPanel>(rest, cols - own_step, [&](int j, float& entry) { entry = entries[j]; });
    p.pivots.data[team.matrix() * p.pivots.batch_stride + p.first + own_step] = p.first + place + 1;
  }
  if (row == 0 && first_zero && !p.info[team.matrix()])
    p.info[team.matrix()] = p.first + first_zero;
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
