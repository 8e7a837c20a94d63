// The thread blocks that hold one panel, and how they tell each other what they found.
//
// A short panel takes one block. A taller one takes a cluster, whose blocks write into each other's
// shared memory. Beyond that, or without clusters, a cooperative grid passes letters through L2.
#pragma once

#include "linalg/block.cuh"
#include "linalg/linalg.h"
#include "linalg/panels.h"
#include "ptx/cluster.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/mail.cuh"
#include "runtime/launch.cuh"

namespace sgemm::linalg {

constexpr int kMostClusterBlocks = 16;

struct Team {
  int blocks, threads;
  int floats;  // that its blocks send in a round, all together
  bool is_cooperative;
  int first_matrix = 0;
  Letter* mail = nullptr;

  // A block sends `floats_of_block` in each round, and the first one `more_floats` besides.
  static Team of(int64_t rows, int most_rows, int floats_of_block, int more_floats,
                 const Device& device) {
    // Smaller blocks are quicker with a column, but then there are more to hear from.
    constexpr int kMostRowsAlone = 512, kBestRows = 256, kBestLetters = 1100;
    const int needed = ceil_div(rows, most_rows);
    const int in_cluster = std::min(device.cluster_blocks, kMostClusterBlocks);
    const bool is_cooperative = needed > in_cluster;
    const int wanted = rows <= kMostRowsAlone ? 1 : ceil_div(rows, kBestRows);
    const int allowed = is_cooperative
                            ? std::min(kBestLetters / floats_of_block, most_panel_blocks(device))
                            : in_cluster;
    const int blocks = std::max(needed, std::min(wanted, allowed));
    return {blocks, static_cast<int>(round_up(ceil_div(rows, blocks), kSide)),
            blocks * floats_of_block + more_floats, is_cooperative};
  }

  int64_t matrices_at_once(int64_t batch, const Device& device) const {
    return is_cooperative ? at_most(batch, most_panel_blocks(device) / blocks) : batch;
  }
  size_t mail_bytes(int64_t batch, const Device& device) const {
    return is_cooperative ? matrices_at_once(batch, device) * 2 * floats * sizeof(Letter) : 0;
  }

  __device__ __forceinline__ int rank() const { return blockIdx.x % blocks; }
  __device__ __forceinline__ int matrix() const { return first_matrix + blockIdx.x / blocks; }
};

// In each round, every block sends its part of an array of floats, and receives all of it. A
// __syncthreads() must stand between one round and the next. No block can then be more than a round
// ahead, so two buffers are enough.
class Exchange {
 public:
  static constexpr int kMostFloats = 96;  // in a part

  struct alignas(16) Barriers {
    Barrier of_parity[2];
  };

  // The two arrays follow `barriers`, at the end of the dynamic shared memory.
  __device__ __forceinline__ Exchange(const Team& team, Barriers& barriers, int first, int count)
      : team_(team),
        rank_(uniform(team.rank())),
        mail_(team.mail + uniform(blockIdx.x / team.blocks) * 2 * team.floats),
        barriers_(barriers),
        first_(first),
        count_(count) {
#if __CUDA_ARCH__ >= 900
    if (!is_cluster()) return;
    if (threadIdx.x < 2) barriers.of_parity[threadIdx.x].init(kSide);
    publish_barriers();
    cluster_arrive();
    cluster_wait();
#endif
  }

  __device__ __forceinline__ float* own_part() const { return array() + first_; }

  // By the one warp that has written it.
  __device__ __forceinline__ void send() const {
    __syncwarp();
    if (team_.is_cooperative) {
      const float* const from = own_part() + lane_index();
      Letter* const to = letters() + first_ + lane_index();
#pragma unroll
      for (int i = 0; i < kMostFloats; i += kSide) {
        if (i + lane_index() < count_) post(to[i], {from[i], round_ + 1});
      }
    }
#if __CUDA_ARCH__ >= 900
    if (!is_cluster()) return;
    Barrier& barrier = barriers_.of_parity[round_ % 2];
    if (4 * lane_index() < count_) {
      const float4 &place = four_at(own_part()[4 * lane_index()]), four = place;
#pragma unroll
      for (int rank = 0; rank < kMostClusterBlocks; ++rank) {
        if (rank % 4 == 0 && rank >= team_.blocks) break;
        if (rank < team_.blocks && rank != rank_) post_in_cluster(place, four, barrier, rank);
      }
    }
    // Each lane's own arrival orders what it has read and written.
    barrier.arrive_and_expect(lane_index() == 0 ? (team_.floats - count_) * sizeof(float) : 0);
#endif
  }

  // By every thread.
  __device__ __forceinline__ const float* receive() {
    if (team_.is_cooperative) read_letters();
#if __CUDA_ARCH__ >= 900
    if (is_cluster()) barriers_.of_parity[round_ % 2].wait(round_ / 2 % 2);
#endif
    if (!is_cluster()) __syncthreads();
    const float* received = array();
    ++round_;
    return received;
  }

 private:
  __device__ __forceinline__ bool is_cluster() const {
    return team_.blocks > 1 && !team_.is_cooperative;
  }
  __device__ __forceinline__ float* array() const {
    return reinterpret_cast<float*>(&barriers_ + 1) + round_ % 2 * team_.floats;
  }
  __device__ __forceinline__ Letter* letters() const { return mail_ + round_ % 2 * team_.floats; }

  __device__ __forceinline__ void read_letters() const {
    constexpr int kAtOnce = 5;
    const int others = team_.floats - count_;
#pragma unroll 1
    for (int next = threadIdx.x; next < others; next += kAtOnce * blockDim.x) {
      const auto place = [&](int i) {
        const int index = next + i * blockDim.x;
        return index >= others ? -1 : index < first_ ? index : index + count_;
      };
      const Letter* const mail = letters();
      Letter read[kAtOnce];
      while (true) {
        bool are_here = true;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          read[i] = place(i) < 0 ? Letter{0, round_ + 1} : peek(mail[place(i)]);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) are_here &= read[i].stamp == round_ + 1;
        if (are_here) break;
        wait_for_mail();
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (place(i) >= 0) array()[place(i)] = read[i].value;
      }
    }
  }

  const Team& team_;
  const int rank_;
  Letter* const mail_;
  Barriers& barriers_;
  const int first_, count_;
  unsigned round_ = 0;
};

// Calls visit(j, entry) for a row's first entries. Stepping leaves the compiler no addresses to
// keep.
template <int kMost, class Visit>
__device__ __forceinline__ void along_row(Output row, int count, Visit visit) {
#pragma unroll
  for (int j = 0; j < kMost; ++j, row.data += row.col_stride) {
    if (j < count) visit(j, *row.data);
  }
}

// Storage ends with the Exchange's Barriers.
template <class Storage, class Panel>
void launch_teams(void (*kernel)(Panel, Team), const Panel& panel, Team team,
                  const Context& context) {
  const int64_t at_once = team.matrices_at_once(panel.batch, context.device);
  team.mail = static_cast<Letter*>(context.workspace);
  for (int64_t matrix = 0; matrix < panel.batch; matrix += at_once) {
    team.first_matrix = matrix;
    Grid grid{at_most(panel.batch - matrix, at_once) * team.blocks, dim3(team.threads),
              sizeof(Storage) + 2 * team.floats * sizeof(float)};
    if (team.is_cooperative) {
      // Old stamps would pass for new ones. To clear them itself, the kernel would need a barrier
      // over its grid; and a graph replays the same arguments, so no stamp can be unique.
      const int64_t floats = team.mail_bytes(panel.batch, context.device) / sizeof(float);
      const Output stamps{static_cast<float*>(context.workspace), 0, 1, 0};
      launch_copy({1, 1, floats, {}, stamps, Part::kAll}, context);
      grid.is_cooperative = true;
    } else {
      grid.cluster_blocks = team.blocks, grid.starts_early = true;
    }
    launch(kernel, grid, context, panel, team);
  }
}

}  // namespace sgemm::linalg
