// The product for a convolution's output or input; products.cuh lists its members.
#pragma once

#include "conv/point_scales.cuh"
#include "conv/tiles.cuh"
#include "kit/lanes.cuh"

namespace sgemm::conv {

// Rows are the result's channels and columns its points, and a step of K is 32 of
// the other one's channels under one shift. A tile has 16 points from each of 8 segments.
struct Correlation {
  static constexpr int kSegments = 8, kPoints = kTile / kSegments;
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
  template <class Use>
  static __device__ __forceinline__ void with_runs_of_b(Use use) {
    use(std::integral_constant<int, 1>{});
  }
  // A step that only makes the count even reads the last block again, against zeros.
  __device__ __forceinline__ Planes b(const TileCorner& at, unsigned step, int run,
                                      int rows) const {
    const unsigned shift = shift_count.divide(step);
    return points.from(at.matrix, min(step, blocks - 1),
                       (at.col + run * rows) / kSegments + slots_to(shift));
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

}  // namespace sgemm::conv
