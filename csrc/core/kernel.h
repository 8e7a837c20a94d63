// What a kernel tells the planner of itself, and what its launcher is given.
#pragma once

#include <vector>

#include "core/device.h"
#include "core/group_list.h"
#include "core/problem.h"

namespace sgemm {

// The work of one block: m x n results in each of `matrices` products, k at a time.
struct Tile {
  int m, n, k;
  int matrices = 1;

  constexpr bool operator==(const Tile& other) const {
    return m == other.m && n == other.n && k == other.k && matrices == other.matrices;
  }
};

// Split-K: each product is cut into `count` parts of `length` k, of which the last may be shorter.
// D then holds a matrix for each part.
struct Slices {
  int count;
  int64_t length;
};

struct Variant;

// Everything a launcher needs besides the problem. Launchers neither allocate nor synchronise.
struct Context {
  const Device& device;
  void* stream;
  Tile tile{};
  Slices slices{};
  void* workspace = nullptr;         // 256-byte aligned, uninitialised
  const void* prepared_b = nullptr;  // B as the kernel prepared it earlier, to be used in its place
  const Variant* variant = nullptr;  // which of a product kernel's to run; `tile` is its tile
};

using Launcher = void(const Problem&, const Context&);
using GroupLauncher = void(const GroupPanel&, const Context&);

enum class Arithmetic { kFloat32, kFp16x3, kTf32x3 };

// Which operands a kernel moves a float at a time, and not 16 bytes.
struct NarrowAccess {
  bool a, b, d;
};

// What the cost model must know of a kernel's code. Variants of one family share most weights.
struct CostFamily {
  const char* name = "";
  NarrowAccess (*narrow_access)(const Problem&, const Variant&) =
      [](const Problem&, const Variant&) { return NarrowAccess{}; };
};

// How A reaches a kernel that prepares its operands.
enum class PathOfA {
  kPrepared,  // through the workspace, as B does
  kStreamed,  // as it is, step by step
  kHeld,      // a block keeps whole rows of it while B passes by
};

// One compiled form of a kernel. Its family and its tile together tell it from all others.
struct Variant {
  Tile tile;
  CostFamily cost{};
  int resident_blocks = 1;  // how many share an SM
  size_t shared_bytes = 0;  // as in Needs
  // Null if it takes every problem. A kernel's variants must cover all problems between them.
  bool (*takes)(const Problem&) = nullptr;
  int threads = 0;  // needed only by some CostFamily
  bool takes_groups = false;
  bool mirrors = false;  // it computes one triangle of A times its own transpose
  PathOfA path_of_a = PathOfA::kPrepared;
  Features features = 0;

  Needs needs() const { return {features, shared_bytes}; }
};

// Teaching rungs run as written. Tuned kernels compete under the policies, and the planner may
// transpose their problem or slice its K.
enum class Role { kTeaching, kTuned };

struct Kernel {
  const char* name;
  const char* idea;
  Arithmetic arithmetic;
  Role role;
  Launcher* launch;  // null in a build without CUDA
  std::vector<Variant> variants;
  // Every variant sums K in the same order, whatever the layout, as "invariant" needs.
  bool keeps_order = false;
  // For a kernel that prepares its operands in a pass of their own.
  size_t (*workspace_bytes)(const Problem&, const Variant&, Slices, bool b_is_prepared) = nullptr;
  // For a kernel with variants that take groups.
  struct {
    GroupLauncher* launch;
    size_t (*workspace_bytes)(const GroupPanel&);
  } groups{};
};

}  // namespace sgemm
