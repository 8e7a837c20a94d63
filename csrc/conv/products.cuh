// The two products that make up convolutions. Each lays out its workspace, and tells the kernels:
//   tiles                which tiles there are; the K of this scheduler counts steps;
//   a(), b()             where the halves of a tile's step lie, B's in runs of so many rows;
//   with_runs_of_b()     how many such runs a tile needs;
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

#include "conv/correlation.cuh"
#include "conv/weight_sums.cuh"
#include "ptx/grid_dependency.cuh"
#include "runtime/launch.cuh"

namespace sgemm::conv {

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
