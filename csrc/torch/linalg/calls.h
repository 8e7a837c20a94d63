// What the overrides of the solvers and the decompositions share: how a call is judged, and how
// results reach the tensors of an out form.
#pragma once

#include "plan/costs/choices.h"
#include "torch/common/route.h"
#include "torch/linalg/lowering.h"

namespace sgemm {

// A call of any of the solvers. One that has no right-hand sides has `a` for `b`.
struct SolverCall {
  const Tensor &a, &b;
  bool left = true;
};

// Empty if torch would refuse the operands.
c10::DimVector result_sizes(const SolverCall& call);

// kTaken, or why the call is left to torch, which refuses an invalid one in its own words.
Reason judge(const SolverCall& call, const Attempt& attempt);

// The same for a decomposition of `a`. fits() says whether panels can hold its rows on the current
// stream's share of the GPU.
Reason judge(linalg::Decomposition decomposition, const Tensor& a,
             c10::function_ref<bool(const Device&)> fits);

// One result, as torch would allocate it.
struct ResultShape {
  c10::DimVector sizes;
  at::ScalarType dtype = at::kFloat;
  bool is_by_columns = false;
  bool takes_any_strides = false;  // the kernels do, if one steps through the batch

  // With the batch sizes of `a`, and then these.
  static ResultShape like(const Tensor& a, at::IntArrayRef last, at::ScalarType dtype = at::kFloat);
  static ResultShape matrices(const Tensor& a, int64_t rows, int64_t cols);

  // Whether torch would write it to `out` without an error or a warning. True of an undefined one.
  bool suits(const Tensor& out, c10::Device device) const;

  Tensor allocate(const Tensor& like) const;

  // `out` if the kernels can work in it, and otherwise a new tensor. The first input must be read
  // before anything is written, since it may be the very same view.
  Tensor place_for(const Tensor& out, at::TensorList inputs) const;
};

bool is_any_alias(at::TensorList outs, at::TensorList inputs);

// Routes the functional form of an op, or with `outs` its out form. work() gets a tensor of each
// shape to fill.
template <class Result, size_t kCount, class Work, class... Outs>
Result route_results(const Route<Result>& route, at::TensorList inputs,
                     const ResultShape (&shapes)[kCount], c10::function_ref<Reason()> judge_call,
                     const Work& work, Outs&... outs) {
  const std::array<Tensor, kCount> given{outs...};
  const auto judge_all = [&] {
    const Reason reason = judge_call();
    for (size_t i = 0; i < kCount && reason == kTaken; ++i) {
      if (!shapes[i].suits(given[i], inputs[0].device())) return kUnusual;
    }
    return reason;
  };
  const auto run = [&]() -> Result {
    std::array<Tensor, kCount> results;
    for (size_t i = 0; i < kCount; ++i) results[i] = shapes[i].place_for(given[i], inputs);
    std::apply(work, results);
    if constexpr (sizeof...(outs) == 0) {
      return std::make_from_tuple<Result>(std::move(results));
    } else {
      for (size_t i = 0; i < kCount; ++i) {
        if (!given[i].is_same(results[i])) given[i].copy_(results[i]);
      }
      return Result(outs...);
    }
  };
  return route(judge_all, run, is_any_alias({outs...}, inputs));
}

}  // namespace sgemm
