// What fp16x3 tells the planner of its variants.
#pragma once

#include "gemm/fp16x3/direct.h"
#include "gemm/fp16x3/stationary.h"

namespace sgemm {

inline std::vector<Variant> fp16x3_variants() {
  using namespace fp16x3;
  // Its loads are the split pass's slabs. Its stores are fastest along rows that fill a tile.
  const CostFamily cost{"fp16x3", [](const Problem& p, const Variant&) {
                          return NarrowAccess{false, false, p.d.col_stride != 1 || p.n < kTile};
                        }};
  Variant square{{kTile, kTile, kChunkK}, cost};
  square.takes_groups = square.mirrors = true;

  // The direct variant stores whole lines quickly, whichever way D lies.
  const CostFamily direct_cost{"fp16x3 direct", [](const Problem& p, const Variant&) {
                                 const Problem stored = p.d.is_row_major() ? p : p.transposed();
                                 return NarrowAccess{false, false,
                                                     stored.d.col_stride != 1 || stored.n < kTile};
                               }};
  Variant direct{{kTile, kTile, kStepK}, direct_cost};
  direct.takes = takes_directly;
  direct.path_of_a = PathOfA::kStreamed;
  direct.features = kWgmma | kTma;

  // The A-stationary one stores runs of 64 bytes, which should not straddle sectors or lines.
  const CostFamily short_cost{"fp16x3 stationary", [](const Problem& p, const Variant&) {
                                return NarrowAccess{!p.a.has_rows_of_fours(p.k), false,
                                                    p.d.row_stride % 16 != 0};
                              }};
  Variant short_k{
      {stationary::kSide, stationary::kSide, kStepK}, short_cost, stationary::kResident};
  short_k.takes = stationary::takes;
  short_k.path_of_a = PathOfA::kHeld;
  short_k.features = kWgmma | kTma;

  Variant flat{{kTile / 2, kTile, kChunkK}, cost};
  for (Variant* variant : {&square, &flat}) {
    const Needs needs = needs_of(variant->tile.m);
    variant->features = needs.features, variant->shared_bytes = needs.shared_bytes;
  }
  return {square, flat, direct, short_k};
}

inline fp16x3::Slabs slabs_of(const Variant& variant, bool b_is_a = false) {
  using fp16x3::Slabs;
  if (variant.path_of_a == PathOfA::kHeld) return Slabs::kOfBAlone;
  if (variant.path_of_a == PathOfA::kStreamed) return Slabs::kOfB;
  return b_is_a ? Slabs::kOfA : Slabs::kOfBoth;
}

inline size_t fp16x3_workspace_bytes(const Problem& p, const Variant& variant, Slices slices,
                                     bool b_is_prepared) {
  using namespace fp16x3;
  const auto prepared_b = b_is_prepared ? std::optional(Arena{}) : std::nullopt;
  // Never kOfA: one panel on the diagonal of x @ x.T is a Gram matrix, but the others need both.
  return lay_out_workspace(p, slices, {}, prepared_b, slabs_of(variant)).bytes;
}

}  // namespace sgemm
