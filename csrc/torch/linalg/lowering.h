// Runs the solvers' steps on tensors, which are valid, float32 and not empty.
#pragma once

#include "torch/common/tensors.h"
#include "torch/common/workspace.h"
#include "torch/products/launch.h"

namespace sgemm::linalg {

// Tensor cores sum in short chunks. "invariant" runs tf32x3 wherever that is fast, and needs no
// workspace.
inline Choice with_short_sums(const Problem& p, const Device& facts) {
  const auto runs_fma = [&](Choice choice) {
    return remembered_plan({p, choice}, facts).kernel->arithmetic == Arithmetic::kFloat32;
  };
  if (!has_fast_tensor_cores(facts) || !runs_fma({})) return {};
  const Choice invariant{Policy::kInvariant};
  return runs_fma(invariant) ? Choice{Policy::kNamed, find_kernel("fp16x3")} : invariant;
}

// The list must outlive them.
inline Steps steps_on(Operands tensors) {
  const Device& facts = backend().facts(tensors[0]->device());
  const auto launch = [tensors](const auto& step) { Stream(tensors).launch(step); };
  const auto multiply = [tensors, &facts](Problem p, Sums sums) {
    launch_problem(p, sums == Sums::kShort ? with_short_sums(p, facts) : Choice{}, tensors);
  };
  const auto launch_panel = [tensors](const auto& panel) {
    Stream stream(tensors);
    stream.reserve(*stream.workspace_bytes(panel), Need::kAnyway);
    stream.launch(panel);
  };
  const int64_t leaf_order = std::min(backend().leaf_order(), largest_leaf(facts));
  return {multiply, launch, launch, launch, leaf_order, launch_panel, launch, launch_panel};
}

inline int64_t count_matrices(const Tensor& x) { return x.numel() / (x.size(-2) * x.size(-1)); }

// One stride must step through all its matrices, which may broadcast to the batch of `like`.
inline Output view_of(const Tensor& x, const Tensor& like) {
  return {const_cast<float*>(x.const_data_ptr<float>()), x.stride(-2), x.stride(-1),
          *batch_stride_of(x, like.sizes())};
}
inline Output view_of(const Tensor& x) { return view_of(x, x); }

// Calls visit(batch, input, output) for runs of matrices, each of which spans at least the longest
// batch dimension. The two tensors have the same batch sizes.
inline void for_each_run(const Tensor& input, const Tensor& output,
                         c10::function_ref<void(int64_t, Input, Output)> visit) {
  const at::IntArrayRef sizes = output.sizes();
  const auto in = batch_stride_of(input, sizes), out = batch_stride_of(output, sizes);
  if (in && out) {
    return visit(count_matrices(output),
                 {input.const_data_ptr<float>(), input.stride(-2), input.stride(-1), *in},
                 {output.mutable_data_ptr<float>(), output.stride(-2), output.stride(-1), *out});
  }
  const int64_t shortest = std::min_element(sizes.begin(), sizes.end() - 2) - sizes.begin();
  for (int64_t index = 0; index < sizes[shortest]; ++index) {
    for_each_run(input.select(shortest, index), output.select(shortest, index), visit);
  }
}

inline void copy_part(const Tensor& from, const Tensor& to, Part part) {
  if (is_same_view(from, to)) return;
  for_each_run(from, to, [&](int64_t batch, Input input, Output output) {
    Stream({&from, &to}).launch(Copy{batch, to.size(-2), to.size(-1), input, output, part});
  });
}

inline Tensor transposed_if(bool condition, const Tensor& x) { return condition ? x.mT() : x; }

using Routine = void(const System&, const Steps&);

// `a` and `x` have the same batch sizes.
inline void run(Routine routine, const Tensor& a, const Tensor& x, bool upper, bool unitriangular) {
  for_each_run(a, x, [&](int64_t batch, Input triangle, Output unknowns) {
    routine({batch, x.size(-2), x.size(-1), triangle, unknowns, upper, unitriangular},
            steps_on({&a, &x}));
  });
}

}  // namespace sgemm::linalg
