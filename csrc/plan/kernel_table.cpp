#include "plan/kernel_table.h"

#include <algorithm>

#include "gemm/fma/gemv.h"
#include "gemm/fma/large.h"
#include "gemm/fma/small.h"
#include "gemm/fma/thin.h"
#include "gemm/fma/tiny.h"
#include "gemm/fp16x3/variants.h"
#include "gemm/tf32x3/tf32x3.h"

namespace sgemm {

Launcher launch_naive, launch_coalesced, launch_smem, launch_tile1d, launch_tile2d,
    launch_vectorized, launch_warptile, launch_pipelined, launch_large, launch_gemv, launch_thin,
    launch_tiny, launch_small, launch_tf32x3, launch_fp16x3;
GroupLauncher launch_tf32x3_groups, launch_fp16x3_groups;

#ifdef SGEMM_WITHOUT_CUDA
#define SGEMM_LAUNCHER(name) nullptr
#else
#define SGEMM_LAUNCHER(name) launch_##name
#endif

// Under four waves of 128 x 256 on Hopper, where a last wave that is part empty costs much.
static bool has_few_large_tiles(const Problem& p) { return 1.0 * p.batch * p.m * p.n < 1 << 24; }

const std::vector<Kernel>& kernel_table() {
  // clang-format off
  static const auto& table = *new std::vector<Kernel>{  // threads may outlive main()
      {"naive", "a thread for each entry, neighbours on different rows",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(naive), {{{32, 32, 1}}}},
      {"coalesced", "neighbouring threads on neighbouring columns",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(coalesced), {{{32, 32, 1}}}},
      {"smem", "32x32 tiles of A and B in shared memory",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(smem), {{{32, 32, 32}}}},
      {"tile1d", "a column of entries for each thread",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(tile1d), {{{64, 64, 8}}}},
      {"tile2d", "8x8 entries a thread, in registers",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(tile2d), {{{128, 128, 8}}}},
      {"vectorized", "16-byte accesses and no bank conflicts",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(vectorized), {{{128, 128, 8}}}},
      {"warptile", "block, warp and thread tiles",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(warptile), {{{128, 128, 8}}}},
      {"pipelined", "asynchronous copies that overlap the arithmetic",
       Arithmetic::kFloat32, Role::kTeaching, SGEMM_LAUNCHER(pipelined),
       {{{128, 256, 16}, {"large"}, 1, 50176}, {{64, 128, 16}, {"large"}, 3, 0, has_few_large_tiles}}},
      {"large", "the ladder's top rung, tuned for every size and layout",
       Arithmetic::kFloat32, Role::kTuned, SGEMM_LAUNCHER(large), large_variants(), /*keeps_order=*/true},
      {"gemv", "streams the matrix once past a few rows or columns",
       Arithmetic::kFloat32, Role::kTuned, SGEMM_LAUNCHER(gemv), gemv_variants()},
      {"thin", "streams the rows of a tall product with tiny K and N",
       Arithmetic::kFloat32, Role::kTuned, SGEMM_LAUNCHER(thin), thin_variants()},
      {"tiny", "many tiny products to a block",
       Arithmetic::kFloat32, Role::kTuned, SGEMM_LAUNCHER(tiny), tiny_variants()},
      {"small", "the warps of a block share K, for the least latency",
       Arithmetic::kFloat32, Role::kTuned, SGEMM_LAUNCHER(small), small_variants()},
      {"tf32x3", "one pass that splits into two TF32 parts on the way to the tensor cores",
       Arithmetic::kTf32x3, Role::kTuned, SGEMM_LAUNCHER(tf32x3), tf32x3_variants(), /*keeps_order=*/true, nullptr,
       {SGEMM_LAUNCHER(tf32x3_groups)}},
      {"fp16x3", "splits into two float16 halves, multiplies on tensor cores, certifies each result",
       Arithmetic::kFp16x3, Role::kTuned, SGEMM_LAUNCHER(fp16x3), fp16x3_variants(), /*keeps_order=*/false, fp16x3_workspace_bytes,
       {SGEMM_LAUNCHER(fp16x3_groups), fp16x3_groups_workspace_bytes}},
  };
  // clang-format on
  return table;
}

const Kernel* find_kernel(std::string_view name) {
  for (const Kernel& kernel : kernel_table()) {
    if (name == kernel.name) return &kernel;
  }
  return nullptr;
}

const char* arithmetic_name(Arithmetic arithmetic) {
  switch (arithmetic) {
    case Arithmetic::kFp16x3:
      return "3 float16 products";
    case Arithmetic::kTf32x3:
      return "3 TF32 products";
    default:
      return "float32 FMA";
  }
}

bool is_usable(const Kernel& kernel, const Device& device) {
  return std::any_of(kernel.variants.begin(), kernel.variants.end(),
                     [&](const Variant& variant) { return device.meets(variant.needs()); });
}

bool is_usable(Arithmetic arithmetic, const Device& device) {
  return std::any_of(kernel_table().begin(), kernel_table().end(), [&](const Kernel& kernel) {
    return kernel.arithmetic == arithmetic && is_usable(kernel, device);
  });
}

std::string why_unusable(const Kernel& kernel, const Device& device) {
  // Later features have higher bits, so this is the variant for the oldest GPUs.
  Features least = ~0u;
  for (const Variant& variant : kernel.variants) least = std::min(least, variant.features);
  if (is_usable(kernel, device)) return "";
  return device.has(least) ? "it needs more shared memory than " + device.name + " has"
                           : device.why_lacks(least);
}

}  // namespace sgemm
