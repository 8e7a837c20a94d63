// Which operands should pass through L2 without staying.
#pragma once

#include "core/kernel.h"

namespace sgemm {

// Streaming suits an operand whose every entry goes to one block only, and only in a product too
// big for L2: a smaller one that is repeated, as in an iterative solver, must stay there.
inline bool streams_b(const Problem& p, const Context& context, double share_of_l2 = 1) {
  const bool read_once = p.m <= context.tile.m && (p.batch == 1 || p.b.batch_stride != 0);
  const double floats = p.batch * (1.0 * p.k * (p.m + p.n) + 1.0 * p.m * p.n);
  return read_once && sizeof(float) * floats > share_of_l2 * context.device.l2_bytes;
}

inline bool streams_a(const Problem& p, const Context& context) {
  const Tile flipped{context.tile.n, context.tile.m, context.tile.k};
  return streams_b(p.transposed(), {context.device, context.stream, flipped});
}

}  // namespace sgemm
