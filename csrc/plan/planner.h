// Chooses how to run a product. A pure function of sizes, strides, alignment and device facts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/cost_model.h"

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

// The sizes that one launch covers.
struct Panel {
  int64_t batch, m, n, k;
};

struct Plan {
  const Kernel* kernel;
  const Variant* variant;
  bool transposed;
  int k_slices;
  Panel panel;
  size_t workspace_bytes;
  Amounts amounts;  // of one panel
  double seconds;   // predicted
};

// Every legal plan, the best first. Only the alignment of the problem's pointers is looked at.
std::vector<Plan> candidates(const Problem& problem, const Device& device, Choice choice,
                             size_t workspace_cap = kWorkspaceCap);

// The first candidate; throws std::runtime_error with the reason if there is none. Under a policy,
// a cap of 0 gives a plan that needs no workspace.
Plan plan(const Problem& problem, const Device& device, Choice choice,
          size_t workspace_cap = kWorkspaceCap);

// plan(), remembered for this thread's recent problems. `device` must never change or move.
Plan remembered_plan(const Problem& problem, const Device& device, Choice choice);

}  // namespace sgemm
