#include "core/architecture.h"

#include <algorithm>

#include "core/device.h"

namespace sgemm {

// Tensor rates are from NVIDIA's datasheets, and SGEMM's share from public measurements with
// torch. On a B200, whose float16 peak is 2,250 TFLOP/s, FlashAttention-2 gets 381
// (github.com/Dao-AILab/flash-attention/issues/1589). It does more than multiply, so mma.sync's
// share is taken as a quarter, which is an A100's rate per SM and clock.
const std::vector<Architecture>& architectures() {
  constexpr Features kSm80 = kFloat16Mma | kTf32Mma | kAsyncCopy;
  constexpr Features kSm90 = kSm80 | kClusters | kDependentLaunch;
  // clang-format off
  static const auto& table = *new std::vector<Architecture>{  // threads may outlive main()
      // name         since  features     specific       lanes sgemm ratio share
      {"Volta",         0,   0,           0,              64,  0.9,  0,    1},
      {"Turing",        75,  kFloat16Mma, 0,              64,  0.9,  4,    1,    "compute capability 7.5"},
      {"Ampere",        80,  kSm80,       0,              64,  0.97, 8,    1,    "compute capability 8.0"},
      {"Ampere RTX",    86,  kSm80,       0,             128,  0.65, 2,    1},
      {"Hopper",        90,  kSm90,       kTma | kWgmma, 128,  0.77, 7.4,  0.6,  "a Hopper GPU (H100, H200)"},
      {"Blackwell",     100, kSm90,       0,             128,  0.89, 14,   0.25, nullptr, /*cublas_emulates=*/true},
      {"Blackwell RTX", 110, kSm90,       0,             128,  0.65, 2,    1},
  };
  // clang-format on
  return table;
}

const Architecture& architecture_of(int capability) {
  auto found = architectures().rbegin();
  while (found->capability > std::max(capability, 0)) ++found;
  return *found;
}

namespace {

Features features_of_code(const Device& device) {
  return architecture_of(device.code_capability).features |
         (device.code_is_specific ? device.architecture().specific_features : 0);
}

}  // namespace

bool Device::has(Features wanted) const {
  const Features denied = tensor_sums != TensorSums::kUnknown ? 0 : kFloat16Mma | kTf32Mma | kWgmma;
  return code_capability > 0 && !(wanted & (~features_of_code(*this) | denied));
}

std::string Device::why_lacks(Features wanted) const {
  if (has(wanted)) return "";
  const auto offers = [&](const Architecture& x) {
    return !(wanted & ~(x.features | x.specific_features));
  };
  const std::string version =
      std::to_string(capability / 10) + "." + std::to_string(capability % 10);
  const std::string gpu = name + " (compute capability " + version + ")";
  if (!offers(architecture())) {
    const auto first = std::find_if(architectures().begin(), architectures().end(), offers);
    return std::string("it needs ") + first->as_needed + ", and this is " + gpu;
  }
  if (code_capability > 0 && !(wanted & ~features_of_code(*this))) {
    return "the tensor cores of " + gpu + " add in a way that its error bound does not cover";
  }
  return "this build has no code for it on " + gpu +
         "; rebuild, in the source folder, with: TORCH_CUDA_ARCH_LIST=" + version +
         (architecture().specific_features ? "a" : "") +
         " pip install --no-cache-dir --no-deps --force-reinstall .";
}

}  // namespace sgemm
