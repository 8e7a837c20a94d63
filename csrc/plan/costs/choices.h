// Whether enable() takes a call, or leaves it to torch. No pointer of a problem is followed.
#pragma once

#include <optional>

#include "attention/attention.h"
#include "conv/convolution.h"
#include "plan/costs/model.h"

namespace sgemm {

enum class Op { kProduct, kComplexProduct, kAttention, kConvolution, kSolver };

// Its own row of weights.inc: the solvers' thresholds, or for each kind of call the margin by which
// we must be expected to win, which covers the error of the estimates.
const Model& thresholds_of(Op op);

// Whether its choice was ever measured on such a GPU. If not, enable() takes only clear wins, which
// are those that are predicted to win by at least this margin.
inline bool is_measured(Op op, const Device& device) { return thresholds_of(op).is_fitted(device); }
constexpr double kClearMargin = 1.25;

// Whether real products were measured to lose so rarely there that none need be judged.
inline bool takes_every_product(const Device& device) {
  return is_measured(Op::kProduct, device) && thresholds_of(Op::kProduct).weights(device)[0] == 0;
}

// Whether it is a vector times the rows of a large matrix. Both sides then run at the speed of the
// memory, and cuBLAS needs no second launch to add up the slices of K.
bool is_cublas_faster(const Problem& problem, const Device& device);

// torch's time is taken to be that of our best FMA plan, which on Hopper is a little shorter.
// `device` must never change or move.
bool is_clear_win(const Problem& problem, const Device& device);

// With contiguous matrices, and no addresses.
inline Problem dense_problem(int64_t batch, int64_t m, int64_t n, int64_t k) {
  return {batch,
          m,
          n,
          k,
          1,
          0,
          {nullptr, k, 1, m * k},
          {nullptr, n, 1, k * n},
          {},
          {nullptr, n, 1, m * n}};
}

struct Contest {
  Op op;
  Estimate ours, torchs;
  int margin = 0;                      // which of the op's
  std::optional<bool> verdict = {};    // of a rule, where the estimates do not apply
  double clear_margin = kClearMargin;  // the least, where the choice was never measured
  double least_margin = 0;             // on any GPU, so that the worst case stays within its limit

  bool is_won(const Device& device) const;
};

struct ComplexSizes {
  double terms;     // the result's entries times K
  int64_t entries;  // of the operands and the result
  size_t copied_bytes;
};

Contest complex_contest(const ComplexSizes& sizes, const Device& device);

inline bool complex_beats_torch(const ComplexSizes& sizes, const Device& device) {
  return complex_contest(sizes, device).is_won(device);
}

// Whether to copy a product's operands first: those of a batch that has no common stride, and so
// takes many launches; or one of interleaved matrices, which kernels fetch `passes` times over.
bool joining_batch_pays(int64_t launches, int copies, size_t copied_bytes);
bool unpacking_pays(int64_t passes, size_t bytes);

// Whether a filter of one tap is best a product for each image, which reads the whole weight, or
// writes a whole gradient for it. Both sizes count entries.
inline bool product_for_each_image_pays(int64_t image, int64_t weight, bool is_weights_gradient) {
  return is_weights_gradient ? image >= 2 * weight : 4 * image >= weight;
}

// Whether to join attention's batch dimensions, which saves so many launches, and may repeat a mask
// of so many logits.
inline bool folding_batch_pays(int64_t launches, int64_t repeated_logits) {
  return launches > 6 && repeated_logits <= 128 * 128;
}

namespace linalg {

struct Sizes {
  int64_t batch, order;
  int64_t columns;  // right-hand sides of each matrix; the order where there are none
  int64_t run;      // the fewest matrices that one pass of the recursion may get
};

// While a call is traced there is no device, and borrowed thresholds serve.
bool beats_torch(const Sizes& sizes, const Device& device = {});

// Whether it is so large that products take most of its time, and those are clear wins.
bool is_clear_win(const Sizes& sizes, const Device& device);

enum class Decomposition { kLu, kQr, kReflectors, kLeastSquares };

struct Matrices {
  int64_t batch, rows, cols;

  // Whether torch's geqrf and lstsq give them to cuBLAS's batched kernels.
  bool suits_cublas() const { return rows <= 256 && batch >= std::max<int64_t>(2, rows / 16); }
};

bool beats_torch(Decomposition decomposition, const Matrices& matrices, const Device& device);
bool is_clear_win(Decomposition decomposition, const Matrices& matrices, const Device& device);

}  // namespace linalg

namespace svd {

struct Sizes {
  int64_t batch;
  int64_t order, length;  // a matrix's shorter side, and its longer one
};

// Most of its arithmetic is in float64.
inline bool suits(const Device& device) { return device.float64_ratio >= 0.25; }

bool beats_torch(const Sizes& sizes, const Device& device);

}  // namespace svd

// The rest ask the kernels, and so are not in a build without CUDA.
namespace attention {

// Against torch's fused kernel, or for grouped queries that it cannot fuse, its unfused route.
Contest contest(const Problem& p, bool torch_fuses, const Device& device);
bool beats_torch(const Problem& p, bool torch_fuses, const Device& device);

// Whether so few queries meet so many keys that products would be faster, as they divide the keys
// among blocks.
bool is_faster_unfused(const Problem& p, const Device& device);

}  // namespace attention

namespace conv {

// Against cuDNN in float32. It searches for its best kernel where torch's `benchmark` flag is on.
Contest contest(const Problem& p, bool cudnn_searches, const Device& device);
bool beats_torch(const Problem& p, bool cudnn_searches, const Device& device);

}  // namespace conv
}  // namespace sgemm
