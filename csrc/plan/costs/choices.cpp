#include "plan/costs/choices.h"

#include "linalg/panels.h"
#include "plan/costs/products.h"
#include "plan/planner.h"

namespace sgemm {
namespace {

std::vector<Term> margins_of_convolutions() {
  std::vector<Term> margins;
  for (const std::string method : {"direct", "grouped", "transformed"}) {
    for (const char* width : {" wide", " thin"}) {
      for (const char* sum : {" output", " input", " weight"}) {
        margins.push_back({(new std::string(method + width + sum))->c_str(), kClearMargin});
      }
    }
  }
  margins.push_back({"depthwise weight", kClearMargin});
  return margins;
}

}  // namespace

const Model& thresholds_of(Op op) {
  static const auto& by_op =
      *new std::vector<Model>{{"products against torch", {{"margin", kClearMargin}}},
                              {"complex", {{"margin", 1.25}}},
                              {"attention",
                               {{"margin of short heads", 1.25},
                                {"margin of decoding", 1.25},
                                {"margin of narrow tiles", 1.25},
                                {"margin of wide tiles", 1.25}}},
                              {"convolutions", margins_of_convolutions()},
                              {"solvers",
                               {{"least order", 128},
                                {"columns that fill the GPU", 4096},
                                {"least order of LU", 512},
                                {"least order of QR", 256},
                                {"least order of SVD", 128}}}};
  return by_op[static_cast<int>(op)];
}

bool Contest::is_won(const Device& device) const {
  if (verdict) return *verdict;
  const double least = std::max(is_measured(op, device) ? 0 : clear_margin, least_margin);
  return torchs.seconds(device) >
         std::max(thresholds_of(op).weights(device)[margin], least) * ours.seconds(device);
}

bool is_cublas_faster(const Problem& problem, const Device& device) {
  const Problem p = problem.n == 1 ? problem.transposed() : problem;
  return p.batch == 1 && p.m == 1 && p.b.is_row_major() && std::min(p.n, p.k) > 32 &&
         4.0 * sizeof(float) * p.n * p.k >= device.l2_bytes;
}

// cuBLAS stays under the FMA peak. We beat it on tensor cores, but only after making the copies.
Contest complex_contest(const ComplexSizes& s, const Device& device) {
  static const auto& ours =
      *new Model("complex/ours", {{"launches", 30}, {"arithmetic", 1.4}, {"traffic", 2.5}});
  static const auto& cublas =
      *new Model("complex/cublas", {{"launches", 4}, {"arithmetic", 1.2}, {"traffic", 0.5}});
  const double by_fma = 8 * s.terms / device.fma_flops;
  const Arithmetic arithmetic = best_arithmetic(device);
  const double traffic = 2 * sizeof(float) * s.entries / device.bytes_per_second;
  const double copies = s.copied_bytes / device.bytes_per_second;
  Contest contest{
      Op::kComplexProduct,
      {&ours, {kMicrosecond, 8 * s.terms / peak_flops(arithmetic, device), traffic + copies}},
      {&cublas, {kMicrosecond, by_fma, traffic}}};
  if (arithmetic == Arithmetic::kFloat32) contest.verdict = false;
  return contest;
}

// These count the bytes that a strided copy would write in that time. They are tuned with
// benchmarks/cliffs.py, and not fitted.
constexpr double kLaunchCost = 4 << 20;
constexpr double kCopySetupCost = 1.25 * kLaunchCost;  // its launch, its allocation and its views

bool joining_batch_pays(int64_t launches, int copies, size_t copied_bytes) {
  return (launches - 1) * kLaunchCost > copies * kCopySetupCost + copied_bytes;
}

bool unpacking_pays(int64_t passes, size_t bytes) {
  constexpr double kUnpackingPasses = 3;  // to copy interleaved matrices, and to read the copy
  return (passes - kUnpackingPasses) * bytes > kCopySetupCost;
}

bool linalg::beats_torch(const Sizes& s, const Device& device) {
  const Amounts& thresholds = thresholds_of(Op::kSolver).weights(device);
  const double least_order = thresholds[0], columns_that_fill_gpu = thresholds[1];
  if (s.order < least_order) return false;
  // Passes run one after another, so each must fill the GPU.
  if (s.run < s.batch) return s.run * s.columns >= columns_that_fill_gpu;
  return s.batch > 1 || s.columns > 1;  // torch has a fast route for one vector
}

// Three quarters of the arithmetic is in products whose K is at least a quarter of the order.
bool linalg::is_clear_win(const Sizes& s, const Device& device) {
  constexpr int64_t kLeastOrder = 4096;  // below it, Hopper's Cholesky gains under 1.2x
  const Problem update = dense_problem(s.run, s.order / 4, s.columns, s.order / 4);
  return s.order >= kLeastOrder && sgemm::is_clear_win(update, device);
}

bool linalg::beats_torch(Decomposition decomposition, const Matrices& m, const Device& device) {
  const Amounts& thresholds = thresholds_of(Op::kSolver).weights(device);
  const double least_of_lu = thresholds[2], least_of_qr = thresholds[3];
  const int64_t order = std::min(m.rows, m.cols);
  if (decomposition == Decomposition::kLu) {
    // torch is at its best on one square matrix.
    const double least = m.rows != m.cols ? least_of_lu / 4 : least_of_lu / (m.batch > 1 ? 2 : 1);
    return order >= least ||
           (order >= kLuPanel && m.batch * m.rows * m.cols >= 2 * least_of_lu * least_of_lu);
  }
  const bool is_very_tall = order >= 16 && m.rows * order >= 1 << 19;
  // torch forms each Q by itself, and its batched kernels are fast only on tiny matrices.
  const bool is_torchs_batch =
      decomposition != Decomposition::kQr && m.suits_cublas() && order < 64;
  return order >= least_of_qr || is_very_tall || (m.batch >= 4 && !is_torchs_batch);
}

bool linalg::is_clear_win(Decomposition decomposition, const Matrices& m, const Device& device) {
  const int64_t order = std::min(m.rows, m.cols);
  // torch forms each Q by itself, and we all at once, with a block for each panel.
  if (decomposition == Decomposition::kQr && m.batch >= 16 && m.rows <= 1024) return true;
  return is_clear_win(Sizes{m.batch, order, order, m.batch}, device);
}

// Our launches and waits take most of a millisecond, but only once for a batch. Unless both sides
// are at most 32, torch goes through the batch in turn, and begins a tall matrix with a slow QR.
bool svd::beats_torch(const Sizes& s, const Device& device) {
  if (!suits(device)) return false;
  const double least_order = thresholds_of(Op::kSolver).weights(device)[4];
  if (!is_measured(Op::kSolver, device)) return s.order >= 4 * least_order;
  if (s.length <= 32 || s.order < 4) return false;
  return s.order >= (s.length >= 1000 ? least_order / 2 : least_order) || s.batch >= 8 ||
         s.order * s.length >= 1 << 22;
}

}  // namespace sgemm
