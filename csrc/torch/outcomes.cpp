#include "torch/outcomes.h"

#include <ATen/Context.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "torch/hooks.h"

namespace sgemm {

constexpr size_t kOutcomes = static_cast<size_t>(Outcome::kCount);

struct Tally {
  std::atomic<int64_t> calls[kOutcomes] = {};
};

namespace {

// In the order of Outcome.
constexpr const char* kReasons[] = {
    "",
    "the arguments are invalid, or have named dimensions",
    "TF32 is allowed",
    "this build has no code for the GPU",
    "only kernel='auto' takes this op",
    "the dtype is not float32",
    "the kernels need a Hopper GPU, and a build for it",
    "a size is 0, or 2^31 or more",
    "torch is faster at these sizes",
    "there is no memory for the workspace",
    "the dtype is not float32 or complex64",
    "fp32_precision is 'bfx9', which is faster on this GPU",
    "torch is faster on a complex product that is small or bound by memory",
    "there is no memory for copies of the operands",
    "a head size is over 256",
    "the sequences differ in length, or the causal mask is shifted or slides",
    "torch's versions draw different masks for dropout at these sizes",
    "only kernel='auto' takes all groups at once",
    "the GPU has no tensor cores that beat float32 FMA",
    "cuDNN may use TF32, as it does by default: set torch.backends.cudnn.allow_tf32 = False",
    "the convolution is depthwise",
    "torch is faster with so few channels, or at these sizes",
};
static_assert(std::size(kReasons) == kOutcomes);

// Never destroyed: other threads may still multiply at exit.
struct Tallies {
  std::mutex mutex;
  std::map<std::string, Tally> by_op;
}& tallies = *new Tallies;

at::Float32Precision products_precision() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
}

}  // namespace

Tally& tally_of(std::string_view op) {
  const std::lock_guard<std::mutex> lock(tallies.mutex);
  return tallies.by_op[std::string(op)];
}

void count(Tally& tally, Outcome outcome) { ++tally.calls[static_cast<size_t>(outcome)]; }

Outcome run_if_there_is_room(c10::function_ref<void()> run) {
  try {
    run();
    return Outcome::kTaken;
  } catch (const c10::OutOfMemoryError&) {
    if (at::globalContext().deterministicAlgorithms()) throw;
    return Outcome::kNoWorkspace;
  }
}

bool tf32_is_overridden() {
  static const char* const value = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool is_zero = value && std::string_view(value) == "0";
  return is_zero;
}

bool user_allows_tf32() {
  return !at::NoTF32Guard::should_disable_tf32() &&
         products_precision() == at::Float32Precision::TF32 && !tf32_is_overridden();
}

bool cublas_emulates_float32(const Device& device) {
  return (device.capability == 100 || device.capability == 103) &&
         at::precision2str(products_precision()) == "bfx9";
}

std::map<std::pair<std::string, std::string>, int64_t> override_counts() {
  const std::lock_guard<std::mutex> lock(tallies.mutex);
  std::map<std::pair<std::string, std::string>, int64_t> counts;
  for (const auto& [op, tally] : tallies.by_op) {
    for (size_t outcome = 0; outcome < kOutcomes; ++outcome) {
      if (const int64_t calls = tally.calls[outcome]) counts[{op, kReasons[outcome]}] = calls;
    }
  }
  return counts;
}

void warn_of_tf32() {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  warn_in_python(
      "torch_sgemm.enable() leaves float32 products to torch while TF32 is allowed. To have them "
      "taken, leave torch.backends.cuda.matmul.allow_tf32 False (its fp32_precision 'ieee', or "
      "torch.set_float32_matmul_precision('highest')), and unset TORCH_ALLOW_TF32_CUBLAS_OVERRIDE");
}

void warn_of_no_code(const Device& device) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  const std::string why = device.capability == 0 ? "it was built without kernels"
                                                 : why_unusable(kernel_table().front(), device);
  warn_in_python("torch_sgemm.enable() leaves this GPU's products to torch: " + why);
}

}  // namespace sgemm
