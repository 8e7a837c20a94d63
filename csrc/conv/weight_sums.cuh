// The product for a convolution's weight; products.cuh lists its members.
#pragma once

#include "conv/tiles.cuh"

namespace sgemm::conv {

// Of one operand of the weight's sums.
struct ChannelCensus {
  PerGroup<unsigned> largest;
  PerGroup<Tally> tallies;
  float per_entry;
  Adder adder;
  float root_of_crowd = sqrtf(adder.neighbours);
  float filled = 1;    // the share of the terms in which neither factor is padding
  float unspared = 1;  // the share of the loss that segments of zeros leave

  ChannelCensus(int64_t groups, int64_t channels, float entries, const Device& device, Arena& arena)
      : largest(groups, channels, arena),
        tallies(groups, channels, arena),
        per_entry(1 / entries),
        adder(adder_of(device, Result::kWeight)) {}

  // Its share is the loss against a dense operand, in u. A tap does not read the channel's edges,
  // so the steps are too coarse for those to matter.
  __device__ __forceinline__ Line line(unsigned group, unsigned channel, Place place) const {
    const auto in_steps = [](float x) { return rintf(8 * x) / 8; };
    const Tally tally = tallies.at(group, channel);
    const float density = filled * in_steps(__saturatef(tally.nonzero() * per_entry));
    const float loss = tally.loss(adder, 1, in_steps(tally.sign()) * density) * unspared;
    Line line{tally.scale(largest.at(group, channel), loss), place};
    line.crowd = density * root_of_crowd;
    return line;
  }
};

// Rows are the output's channels, and columns the input's under each shift in turn. A
// step of K is one point from each of 32 segments. Slices of K go to `partials`.
struct WeightSums {
  static constexpr int kSegments = kStepK;
  static constexpr bool kLinesMove = false;

  Matrix output, input, weight;
  unsigned groups;
  Lattice shifts;
  Segments of_output, of_input;
  unsigned tile_rows, padded_rows;
  Divisor padded_channels;
  unsigned cols, steps;

  // The workspace. Its first part must start as zeros.
  Tiles tiles;
  ChannelCensus of_rows, of_channels;
  size_t zeroed_bytes;
  SplitTensor outputs, inputs;
  float* partials;  // groups x slices x rows x cols

  WeightSums(const Problem& p, const Device& device, Arena& arena)
      : WeightSums(p, Geometry(p), device, arena) {}

  SGEMM_HOST_DEVICE unsigned rows() const { return output.channels.count; }

  // The channels are padded to whole runs. Only Hopper's producer takes more than two.
  static int run_on(const Device& device) { return kTile / (device.has(kWgmma) ? 4 : 2); }

  // Whether the segments hold more repeated points than points of their own.
  bool is_mostly_repeats() const { return of_input.slots > 2 * of_input.length; }

  static __device__ __forceinline__ int col_of(int row) { return row; }

  struct Order {
    static __device__ __forceinline__ unsigned parts() { return 1; }
    static __device__ __forceinline__ unsigned steps_in_part(const TileCorner& at) {
      return at.k_count;
    }
    static __device__ __forceinline__ unsigned step(unsigned index) { return index; }
    static __device__ __forceinline__ bool has_factors() { return false; }
    static __device__ __forceinline__ const float* factors(unsigned, unsigned) { return nullptr; }
  };
  static __device__ __forceinline__ Order order() { return {}; }

  __device__ __forceinline__ Planes a(const TileCorner& at, unsigned step) const {
    return outputs.from(at.matrix, at.first_k + step, at.row / 8);
  }
  // Four take the producer so long that a step is a twentieth slower.
  template <class Use>
  __device__ __forceinline__ void with_runs_of_b(Use use) const {
    padded_channels.value() % (kTile / 2) == 0 ? use(std::integral_constant<int, 2>{})
                                               : use(std::integral_constant<int, 4>{});
  }
  // A run beyond the last column repeats the last one.
  __device__ __forceinline__ Planes b(const TileCorner& at, unsigned step, int run,
                                      int rows) const {
    const auto [shift, channel] = column_at(min(at.col + run * rows, cols - rows));
    return inputs.from(at.matrix, at.first_k + step + shifts.place(shift).offset, channel / 8);
  }

  __device__ __forceinline__ Line total_row(const TileCorner& at, int i) const {
    const unsigned row = at.row + i;
    return of_rows.line(at.matrix, row, Place::at_offset(int64_t{row} * cols, row < rows()));
  }
  __device__ __forceinline__ Line total_col(const TileCorner& at, int i) const {
    const unsigned col = at.col + i;
    const auto [shift, channel] = column_at(col);
    const bool exists = col < cols && weight.entry(0, shift, channel);
    return of_channels.line(at.matrix, channel, Place::at_offset(col, exists));
  }
  // Tiny entries matter only beside the total of all slices, which launch_guard_totals() checks.
  __device__ __forceinline__ Line row(const TileCorner& at, int i) const {
    return without_floor(total_row(at, i));
  }
  __device__ __forceinline__ Line col(const TileCorner& at, int i) const {
    return without_floor(total_col(at, i));
  }
  static __device__ __forceinline__ float factor(const Line&) { return 1; }
  // Both operands are often sparse, between two ReLUs.
  __device__ __forceinline__ float share(const Line& row, const Line& col) const {
    const float loss = share_to_add(row.scale.shrinkage, col.scale.shrinkage);
    return share_for_rounded(loss * chance_of_loss(row.crowd * col.crowd, of_rows.adder)) *
           kUnitRoundoff;
  }

  __device__ __forceinline__ float* results(const TileCorner& at) const {
    return partials + int64_t{at.part} * rows() * cols;
  }
  static __device__ __forceinline__ Bounds bounds() { return {{1, 1, 1}}; }
  static __device__ __forceinline__ bool stores_along_rows() { return false; }
  static __device__ __forceinline__ bool has_plain_rows() { return true; }

  __device__ __forceinline__ const Matrix& tensor_a() const { return output; }
  __device__ __forceinline__ const Matrix& tensor_b() const { return input; }

  __device__ __forceinline__ Place row_in_a(const TileCorner& at, int row, unsigned) const {
    return output.channels.place(at.row + row);
  }
  __device__ __forceinline__ Place term_in_a(const TileCorner& at, unsigned term) const {
    return output.points.place(point_of(at, term));
  }
  __device__ __forceinline__ Place col_in_b(const TileCorner& at, int col, unsigned) const {
    return input.channels.place(column_at(at.col + col).channel);
  }
  __device__ __forceinline__ Place term_in_b(const TileCorner& at, unsigned term, int col) const {
    const unsigned shift = column_at(at.col + col).shift;
    return input.points.place(point_of(at, term) + shifts.place(shift).offset);
  }

  struct Column {
    unsigned shift, channel;
  };
  __device__ __forceinline__ Column column_at(unsigned col) const {
    const unsigned channel = padded_channels.divide(col);
    return {col, channel};
  }

 private:
  WeightSums(const Problem& p, const Geometry& geometry, const Device& device, Arena& arena)
      : output(geometry.output()),
        input(geometry.input()),
        weight(geometry.weight()),
        groups(p.groups),
        shifts(geometry.shifts()),
        of_output(cut_into_segments(0)),
        of_input(cut_into_segments(geometry.reach())),
        tile_rows(tallest_tile(rows(), device)),
        padded_rows(round_up(rows(), tile_rows)),
        padded_channels(round_up(input.channels.count, run_on(device))),
        cols(shifts.count * padded_channels.value()),
        steps(of_output.length),
        tiles(groups, padded_rows, cols, steps, tile_rows, choose_slices(device), device, arena),
        of_rows(groups, padded_rows, geometry.outputs_in_channel(), device, arena),
        of_channels(groups, padded_channels.value(), geometry.points_in_phase(), device, arena),
        zeroed_bytes(arena.bytes),
        outputs(groups, of_output.slots, padded_rows, arena),
        inputs(groups, of_input.slots, padded_channels.value(), arena),
        partials(arena.take<float>(int64_t{groups} * tiles.slices() * rows() * cols)) {
    of_rows.filled = geometry.outputs_in_channel() * geometry.share_inside() / output.points.count;
    // In a small image the last segments are empty, and a step of the adder may take only those.
    // One that takes a few others truncates less often.
    const Adder& adder = of_rows.adder;
    const float reached = 1.f * output.points.count / steps / adder.step_k();
    const float spared = powf(ceilf(reached) - reached, adder.step_k() / 4.f);
    const float busy = 2 * (ceilf(reached) - spared);  // in a chunk
    of_rows.unspared = (busy + 1) / (adder.chunk_steps + 1);
  }

  Segments cut_into_segments(unsigned reach) const {
    const unsigned length = round_up(ceil_div(output.points.count, kSegments), 2);
    return {length, length + reach, 0};
  }

  // For the fewest steps on the busiest SM. Storing a tile and adding it up counts as a few more.
  Slices choose_slices(const Device& device) const {
    constexpr int kStepsForTile = 12, kMostWaves = 8;
    const int64_t each = int64_t{groups} * (padded_rows / tile_rows) * ceil_div(cols, kTile);
    const auto slices_for = [&](int64_t count) -> Slices {
      const int64_t length = round_up(ceil_div(steps, std::max<int64_t>(count, 1)), 2);
      return {static_cast<int>(ceil_div(steps, length)), length};
    };
    const auto cost = [&](Slices x) {
      return ceil_div(each * x.count, device.sm_count) * (x.length + kStepsForTile);
    };
    Slices best = slices_for(1);
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const Slices other = slices_for(waves * device.sm_count / each);
      if (cost(other) < cost(best)) best = other;
    }
    return best;
  }

  static __device__ __forceinline__ Line without_floor(Line line) {
    line.scale.floor = 0;
    return line;
  }

  // Terms run along one segment after another, so that neighbours are close in memory.
  __device__ __forceinline__ unsigned point_of(const TileCorner& at, unsigned term) const {
    const unsigned length = at.k_count;
    return of_output.point(term / length, at.first_k + term % length);
  }
};

}  // namespace sgemm::conv
