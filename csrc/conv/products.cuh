// The two products that make up convolutions. Each lays out its workspace, and tells the kernels:
//   tiles                which tiles there are; the K of this scheduler counts steps;
//   a(), b()             where the halves of a tile's step lie, B's in kRunsOfB runs;
//   order()              in which parts the steps are summed;
//   col_of()             which column of the tile a row of B's stage stands for;
//   row(), col()         the Line of each row and column of a tile;
//   factor()             what brings a column's sums into its scale's units;
//   share()              how much of their sum truncation has taken;
//   results(), bounds()  where the lines' places point, and which entries exist;
//   has_plain_rows()     whether only its column decides if an entry of the first rows() exists;
//   tensor_a(), _b()     the operands themselves, in which the repair finds a factor at the sum of
//                        two places: row_in_a() or col_in_b(), and term_in_a() or term_in_b().
#pragma once

#include "conv/geometry.cuh"
#include "conv/point_scales.cuh"
#include "conv/tally.cuh"
#include "kit/lanes.cuh"
#include "kit/schedule/tile_scheduler.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::conv {

struct Line {
  Scale scale;
  Place place;
  float bias;  // of a correlation's row
  union {
    float factor;  // of a correlation's column
    float crowd;   // of the weight's sums: a row's times a column's is a term's neighbours
  };
};

inline unsigned tallest_tile(unsigned rows, const Device& device) {
  return rows > kTile / 2 && device.meets(fp16x3::needs_of(kTile)) ? kTile : kTile / 2;
}

// What both products have.
struct Tiles : TileScheduler<16> {
  unsigned* failures;  // how many results of each tile were not certified

  Tiles(int64_t groups, int64_t rows, int64_t cols, int64_t steps, int tile_rows, Slices slices,
        const Device& device, Arena& arena)
      : TileScheduler({groups, rows, cols, steps},
                      {device, nullptr, {tile_rows, kTile, 1}, slices}),
        failures(arena.take<unsigned>(tiles())) {}
};

// It stands in the place of such a result until the repair. No arithmetic gives a signalling NaN.
constexpr unsigned kFailed = 0x7F800001;

// The output or the input. Rows are its channels and columns its points, and a step of K is 32 of
// the other one's channels under one shift. A tile has 16 points from each of 8 segments.
struct Correlation {
  static constexpr int kRunsOfB = 1, kSegments = 8, kPoints = kTile / kSegments;
  static constexpr bool kLinesMove = true;  // in the tensors, from step to step

  bool is_transposed;  // the result is the input, so the shifts run backward
  Matrix source, target, weight;
  const float* bias;
  int64_t bias_stride;
  unsigned groups, biases;  // in each group
  Lattice shifts;
  Divisor shift_count;
  Bounds whole_shifts;
  unsigned reach;
  Segments segments;
  unsigned blocks, steps;  // of 32 channels; of K, and so even
  unsigned tile_rows, padded_rows;
  Adder adder;
  // A step of the adder that adds only zeros truncates nothing, and padding makes many such. Each
  // pair of an idle and a busy one in a chunk spares this share of the busy one's loss.
  float loss_of_idle_pair;
  // The taps that a stride's phases lack come late in a chunk, so a term has more followers.
  float front_loading;
  // The shares of a busy step's terms, and of its loss, that padding leaves.
  float filled, unspared;

  // The workspace. Its first part must start as zeros.
  Tiles tiles;
  PerGroup<unsigned> of_images;  // the bits of the largest magnitude
  PerGroup<Tally> of_slots;
  PointSurvey survey;
  size_t zeroed_bytes;
  PointScales point_scales;
  PerGroup<Scale> of_rows;
  SplitTensor weights, points;

  Correlation(const Problem& p, const Device& device, Arena& arena)
      : Correlation(p, Geometry(p), device, arena) {}

  static __device__ __forceinline__ int col_of(int row) { return row % 8 * kPoints + row / 8; }

  __device__ __forceinline__ Planes a(const TileCorner& at, unsigned step) const {
    return weights.from(at.matrix, step, at.row / 8);
  }
  // A step that only makes the count even reads the last block again, against zeros.
  __device__ __forceinline__ Planes b(const TileCorner& at, unsigned step, int) const {
    const unsigned shift = shift_count.divide(step);
    return points.from(at.matrix, min(step, blocks - 1), at.col / kSegments + slots_to(shift));
  }

  // Where points have their own scales, each shift is a part. Its steps must be even in number,
  // which may take the step of zeros.
  struct Order {
    const Correlation& x;
    bool by_shift;

    __device__ __forceinline__ unsigned parts() const { return by_shift ? x.shifts.count : 1; }
    __device__ __forceinline__ unsigned steps_in_part(const TileCorner& = {}) const {
      return by_shift ? x.blocks + x.blocks % 2 : x.steps;
    }
    __device__ __forceinline__ unsigned step(unsigned index) const {
      if (!by_shift) return index;
      const unsigned block = index % steps_in_part();
      return block < x.blocks ? block * x.shifts.count + index / steps_in_part() : x.steps - 1;
    }
    __device__ __forceinline__ bool has_factors() const { return by_shift; }
    // For each row of B's stage, or null.
    __device__ __forceinline__ const float* factors(unsigned tile, unsigned part) const {
      if (!by_shift) return nullptr;
      const TileCorner at = x.tiles.corner(tile);
      return &x.point_scales.factors.at(at.matrix, at.col + x.slots_to(part) * kSegments);
    }
  };
  __device__ __forceinline__ Order order() const {
    return {*this, uniform(*survey.is_uneven) != 0};
  }
  bool can_sum_by_shift() const { return blocks % 2 == 0 || shifts.count % 2 == 1; }

  __device__ __forceinline__ Line row(const TileCorner& at, int i) const {
    const Place place = target.channels.place(at.row + i);
    return {of_rows.at(at.matrix, at.row + i), place,
            bias ? bias[(int64_t{at.matrix} * biases + place.outer) * bias_stride] : 0};
  }
  // All that a point of the result reads lies in its own image, or is zero.
  __device__ __forceinline__ Line col(const TileCorner& at, int i) const {
    const unsigned segment = i / kPoints, slot = at.col / kSegments + i % kPoints;
    const unsigned point = segments.point(segment, slot + segments.lead);
    const Place place = target.points.place(point);
    // Under the other shifts, some of the entries meet no weight, and so are no terms.
    Tally all{};
    ShiftCensus terms;
#pragma unroll 3
    for (unsigned shift = 0; shift < shifts.count; ++shift) {
      const Tally one = of_slots.at(at.matrix, (slot + slots_to(shift)) * kSegments + segment);
      all.counts += one.counts, all.bits |= one.bits, all.tiny += one.tiny;
      if (whole_shifts.hold(shifts.place(shift), {})) terms.add(one);
    }
    const float share = share_for_rounded(loss_of_col(all, terms, point)) * kUnitRoundoff;
    if (!*survey.is_uneven || all.bits << 1 == 0)
      return {all.scale(of_images.at(at.matrix, place.outer), share), place, 0, {1}};

    // The largest point that it reads sets its units.
    unsigned largest = 0;
    float most = 0, tiny = 0;
    for (unsigned shift = 0; shift < shifts.count; ++shift) {
      const unsigned index = (slot + slots_to(shift)) * kSegments + segment;
      const Tally one = of_slots.at(at.matrix, index);
      const float factor = one.bits << 1 ? point_scales.factors.at(at.matrix, index) : 0;
      if (factor > most) most = factor, largest = point_scales.largest.at(at.matrix, index);
      tiny = fmaf(one.tiny, factor, tiny);
    }
    Line line{
        all.scale(largest, share), place, 0, {power_of_two(-exponent_of(__float_as_uint(most)))}};
    line.scale.floor = fmaxf(fp16x3::kFloorPerTiny * tiny * line.factor, PointScales::kLeastSum);
    return line;
  }
  static __device__ __forceinline__ float factor(const Line& col) { return col.factor; }
  static __device__ __forceinline__ float share(const Line& row, const Line& col) {
    return share_to_add(row.scale.shrinkage, col.scale.shrinkage);
  }

  __device__ __forceinline__ float* results(const TileCorner& at) const {
    return target.of_group(at.matrix);
  }
  __device__ __forceinline__ Bounds bounds() const { return target.bounds; }
  __device__ __forceinline__ bool stores_along_rows() const { return target.lies_along_channels; }
  __device__ __forceinline__ unsigned rows() const { return target.channels.count; }
  __device__ __forceinline__ bool has_plain_rows() const { return target.has_plain_channels; }

  __device__ __forceinline__ const Matrix& tensor_a() const { return weight; }
  __device__ __forceinline__ const Matrix& tensor_b() const { return source; }

  __device__ __forceinline__ Place row_in_a(const TileCorner& at, int row, unsigned step) const {
    return in_weight(at.row + row, !is_transposed, shift_count.divide(step));
  }
  __device__ __forceinline__ Place term_in_a(const TileCorner&, unsigned term) const {
    const auto [shift, channel] = term_at(term);
    return in_weight(channel, is_transposed, shift);
  }
  __device__ __forceinline__ Place col_in_b(const TileCorner& at, int col, unsigned step) const {
    const unsigned slot = at.col / kSegments + col % kPoints + slots_to(shift_count.divide(step));
    return source.points.place(segments.point(col / kPoints, slot));
  }
  __device__ __forceinline__ Place term_in_b(const TileCorner&, unsigned term, int) const {
    return source.channels.place(term_at(term).channel);
  }

  // Null if it is absent.
  __device__ __forceinline__ const float* weight_at(unsigned group, unsigned row,
                                                    unsigned term) const {
    const auto [shift, channel] = term_at(term);
    return weight.entry(group, (is_transposed ? channel : row) * shifts.count + shift,
                        is_transposed ? row : channel);
  }

 private:
  Correlation(const Problem& p, const Geometry& geometry, const Device& device, Arena& arena)
      : is_transposed(p.result == Result::kInput),
        source(is_transposed ? geometry.output() : geometry.input()),
        target(is_transposed ? geometry.input() : geometry.output()),
        weight(geometry.weight()),
        bias(p.bias),
        bias_stride(p.bias_stride),
        groups(p.groups),
        biases(is_transposed ? p.in_channels : p.out_channels),
        shifts(geometry.shifts()),
        shift_count(shifts.count),
        whole_shifts(geometry.whole_shifts()),
        reach(geometry.reach()),
        segments(cut_into_segments()),
        blocks(ceil_div(source.channels.count, kStepK)),
        steps(round_up(blocks * shifts.count, 2)),
        tile_rows(choose_tile_rows(device)),
        padded_rows(round_up(target.channels.count, tile_rows)),
        adder(adder_of(device, p.result)),
        loss_of_idle_pair(1.f / (adder.chunk_steps + 1)),
        front_loading(is_transposed ? 1 : 1 + (1 - geometry.weight_density()) / 4),
        filled((is_transposed ? 1 : geometry.weight_density()) * source.channels.count /
               round_up(source.channels.count, adder.step_k())),
        unspared((1 - idle_pairs_for_busy_step() * loss_of_idle_pair) * front_loading),
        tiles(groups, padded_rows, segments.length * kSegments, steps, tile_rows, {1, steps},
              device, arena),
        of_images(groups, p.batch, arena),
        of_slots(groups, int64_t{segments.slots} * kSegments, arena),
        survey(groups, p.batch, source.points.count, arena),
        zeroed_bytes(arena.bytes),
        point_scales(groups, int64_t{segments.slots} * kSegments, arena),
        of_rows(groups, padded_rows, arena),
        weights(groups, steps, padded_rows, arena),
        points(groups, blocks, int64_t{segments.slots} * kSegments, arena) {}

  // In u.
  __device__ __forceinline__ float loss_of_col(const Tally& all, const ShiftCensus& terms,
                                               unsigned point) const {
    // Past the last output, a stride may leave no shift to count.
    if (terms.busy == 0 && is_transposed && !source.entry(0, point, 0)) {
      return all.loss(adder, filled, 0) * unspared;
    }
    const float density = terms.density(source.channels.count);
    const float idle_steps = terms.share_beside_padding() * (adder.chunk_steps / 2);
    // Like signs cost nothing against usual weights, so they must not make up for a ReLU's zeros.
    return all.loss(adder, density * filled, density * terms.sum.sign()) * unspared *
           (1 - idle_steps * loss_of_idle_pair);
  }

  // Only the last block of channels has idle steps, and a chunk takes it under two shifts. But if
  // the blocks under all shifts are odd in number, the last chunk has it once.
  float idle_pairs_for_busy_step() const {
    const unsigned busy = ceil_div((source.channels.count - 1) % kStepK + 1, adder.step_k());
    const float of_odd_end = 1.f * (blocks * shifts.count % 2) * busy / shifts.count;
    return busy * (adder.chunk_steps - 2 * busy + of_odd_end) /
           ceil_div(source.channels.count, adder.step_k());
  }

  Segments cut_into_segments() const {
    const unsigned length = ceil_div(target.points.count, kTile) * kPoints;
    return {length, length + reach, is_transposed ? reach : 0};
  }

  // Tiles of half the rows are slower, but there are twice as many.
  unsigned choose_tile_rows(const Device& device) const {
    const unsigned rows = target.channels.count;
    const int64_t count = int64_t{groups} * ceil_div(rows, kTile) * (segments.length / kPoints);
    return 2 * count <= device.sm_count ? kTile / 2 : tallest_tile(rows, device);
  }

  // From a point's own place in its segment to the slot that it reads under that shift.
  __device__ __forceinline__ unsigned slots_to(unsigned shift) const {
    const unsigned offset = shifts.place(shift).offset;
    return is_transposed ? reach - offset : offset;
  }

  __device__ __forceinline__ Place in_weight(unsigned channel, bool is_of_output,
                                             unsigned shift) const {
    return is_of_output ? weight.points.place(channel * shifts.count + shift)
                        : weight.channels.place(channel);
  }

  struct Term {
    unsigned shift, channel;
  };
  __device__ __forceinline__ Term term_at(unsigned term) const {
    unsigned block = term / kStepK;
    const unsigned shift = shift_count.divide(block);
    return {shift, block * kStepK + term % kStepK};
  }
};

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

// The weight. Rows are the output's channels, and columns the input's under each shift in turn. A
// step of K is one point from each of 32 segments. Slices of K go to `partials`.
struct WeightSums {
  static constexpr int kRunsOfB = 2, kRun = kTile / kRunsOfB, kSegments = kStepK;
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
  // A run beyond the last column repeats the last one.
  __device__ __forceinline__ Planes b(const TileCorner& at, unsigned step, int run) const {
    const auto [shift, channel] = column_at(min(at.col + run * kRun, cols - kRun));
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
        padded_channels(round_up(input.channels.count, kRun)),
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

// A sum takes five to nine short kernels, so each of them is launched starting_early().
void launch_split(const Correlation& product, const Context& context);
void launch_split(const WeightSums& product, const Context& context);

template <class Product>
void launch_multiply(const Product& product, const Context& context);

template <class Product>
void launch_multiply_ampere(const Product& product, const Context& context);

template <class Product>
void launch_repair(const Product& product, const Context& context);

void launch_guard_totals(const WeightSums& product, const Context& context);

// With `adds`, the weight already holds the sums of an earlier panel.
void launch_sum_slices(const WeightSums& product, bool adds, const Context& context);

}  // namespace sgemm::conv
