// Chooses how to run a product. A pure function of sizes, strides, alignment and device facts.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/reshape.h"
#include "plan/costs/products.h"

namespace sgemm {

// Larger products work in panels that fit this.
constexpr size_t kWorkspaceCap = size_t{1} << 30;

enum class Policy { kAuto, kIeee, kInvariant, kNamed };

// What `kernel=` asks for.
struct Choice {
  Policy policy = Policy::kAuto;
  const Kernel* kernel = nullptr;  // set for kNamed
};

std::optional<Choice> parse_choice(std::string_view name);

// Every name that parse_choice takes, for error messages.
std::string choice_names();

// What a caller wants. Only the alignment of the problem's pointers is looked at.
struct Request {
  Problem problem;
  Choice choice;
  size_t workspace_cap = kWorkspaceCap;  // under a policy, 0 gives a plan that needs none
  bool b_is_prepared = false;            // the caller has its first matrix split already
};

// The sizes that one launch covers.
struct Panel {
  int64_t batch, m, n, k;
};

// How to meet a request.
struct Plan {
  const Kernel* kernel;
  const Variant* variant;
  bool transposed;
  int k_slices;
  Panel panel;
  bool uses_prepared_b;
  size_t workspace_bytes;
  Amounts amounts;  // of one panel
  double seconds;   // predicted
  // If there is a rest, it takes what lies after the cut. The workspace and the seconds then cover
  // both parts, and the other fields only the first.
  std::shared_ptr<const Plan> rest;
  Cut cut;
  size_t bytes_left_to_rest;  // at the start of the workspace: a split B that the rest uses too
};

// Whether that arithmetic is fast enough on this GPU for a policy to consider it.
bool may_pay(Arithmetic arithmetic, const Device& device);

// The fastest that it can run, of those that may pay.
Arithmetic best_arithmetic(const Device& device);

inline bool has_fast_tensor_cores(const Device& device) {
  return best_arithmetic(device) != Arithmetic::kFloat32;
}

// Every legal plan, the best first.
std::vector<Plan> candidates(const Request& request, const Device& device);

// The first candidate; throws std::runtime_error with the reason if there is none.
Plan plan(const Request& request, const Device& device);

// plan(), remembered for this thread's recent requests. `device` must never change or move.
Plan remembered_plan(const Request& request, const Device& device);

}  // namespace sgemm
