#include "torch/convolution/convolution.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_strided.h>

#include "conv/forms.h"
#include "plan/costs/choices.h"
#include "torch/common/workspace.h"
#include "torch/convolution/pointwise.h"

namespace sgemm {
namespace {

using c10::SymDimVector;
using c10::SymInt;

constexpr Reason kThinOrSmall = "torch is faster with so few channels, or at these sizes";

// The result has its strides, but no address yet.
conv::Problem problem_of(const Convolution& c) {
  const at::IntArrayRef output = c.sizes_of(Result::kOutput), input = c.sizes_of(Result::kInput),
                        weight = c.sizes_of(Result::kWeight);
  const Geometry& g = c.geometry;
  const size_t axes = g.stride.size(), missing = conv::kAxes - axes;
  const SymDimVector result_strides = c.result_strides();
  const auto strided = [&](Result which) {
    const Tensor& x = c[which];
    const at::IntArrayRef strides =
        x.defined() ? x.strides() : c10::asIntArrayRefUnchecked(result_strides);
    conv::Strided view{x.defined() ? const_cast<float*>(x.const_data_ptr<float>()) : nullptr,
                       strides[0], strides[1]};
    std::copy(strides.begin() + 2, strides.end(), view.strides + missing);
    return view;
  };
  conv::Problem p{c.result(), input[0], g.groups, weight[1], weight[0] / g.groups};
  for (size_t i = 0; i < axes; ++i) {
    p.axes[missing + i] = {input[i + 2], output[i + 2], weight[i + 2],
                           g.stride[i],  g.padding[i],  g.dilation[i]};
  }
  p.input = strided(Result::kInput);
  p.weight = strided(Result::kWeight);
  p.output = strided(Result::kOutput);
  if (c.bias.defined()) p.bias = c.bias.const_data_ptr<float>(), p.bias_stride = c.bias.stride(0);
  return p;
}

// False if there is no room for the workspace.
bool launch_into(const Tensor& d, const Convolution& c, conv::Problem p) {
  conv::Strided* const views[] = {&p.output, &p.input, &p.weight};
  views[static_cast<int>(p.result)]->data = d.mutable_data_ptr<float>();
  Stream stream({&d, &c.tensors[0], &c.tensors[1], &c.tensors[2], &c.bias});
  const ConvolutionLaunch launch{p, scratch_left()};
  const std::optional<size_t> bytes = stream.workspace_bytes(launch);
  if (!bytes || !stream.reserve(*bytes)) return false;
  if (p.result == Result::kInput && !conv::reaches_every_input(p)) c.without_terms(d);
  stream.launch(launch);
  return true;
}

// A list of one value holds for every axis. Empty unless there is a value for each, all in range.
at::DimVector for_each_axis(c10::SymIntArrayRef values, size_t axes, int64_t least) {
  if (values.size() != 1 && values.size() != axes) return {};
  at::DimVector all;
  for (size_t axis = 0; axis < axes; ++axis) {
    all.push_back(values[axis % values.size()].guard_int(__FILE__, __LINE__));
    if (all.back() < least) return {};
  }
  return all;
}

}  // namespace

bool beats_cudnn(const conv::Problem& p, const Device& facts) {
  return conv::beats_torch(p, at::globalContext().benchmarkCuDNN(), facts);
}

bool is_left_as_depthwise(Result sum, at::IntArrayRef weight_sizes, int64_t groups) {
  return sum != Result::kWeight && is_depthwise(weight_sizes, groups) &&
         !backend().decide(Decision::kTakeDepthwise, false);
}

Tensor bias_gradient(const Tensor& grad) {
  at::DimVector dims{0};
  for (int64_t dim = 2; dim < grad.dim(); ++dim) dims.push_back(dim);
  return grad.sum(at::IntArrayRef(dims));
}

Tensor along_channels(const Tensor& bias, int64_t dims) {
  Tensor view = bias;
  while (view.dim() < dims - 1) view = view.unsqueeze(-1);
  return view;
}

bool Layer::is_float32() const {
  const auto is_float = [](const Tensor& x) { return x.scalar_type() == at::kFloat; };
  return is_float(input) && is_float(weight) && (!bias || !bias->defined() || is_float(*bias));
}

bool Layer::is_empty() const {
  return known_equal(input.sym_numel(), 0) || known_equal(weight.sym_numel(), 0);
}

std::optional<Convolution> Layer::forward() const {
  const int64_t axes = weight.dim() - 2;
  if (axes < 1 || axes > conv::kAxes || input.dim() != weight.dim()) return {};
  for (const Tensor* x : {&input, &weight, bias && bias->defined() ? &*bias : &input}) {
    if (x->device() != input.device() || x->layout() != at::kStrided || x->is_nested()) return {};
  }
  if (is_empty()) return {};
  Convolution c{{transposed ? input : Tensor(), transposed ? Tensor() : input, weight},
                or_undefined(bias),
                {},
                {for_each_axis(stride, axes, 1), for_each_axis(padding, axes, 0),
                 for_each_axis(dilation, axes, 1), groups.guard_int(__FILE__, __LINE__)}};
  Geometry& g = c.geometry;
  const at::DimVector extra = for_each_axis(output_padding, axes, 0);
  if (g.stride.empty() || g.padding.empty() || g.dilation.empty() || extra.empty()) return {};
  if (g.groups < 1 || (!transposed && c10::sum_integers(extra) > 0)) return {};
  try {
    g.is_channels_last = torch_private::gives_channels_last(*this);
  } catch (const c10::Error&) {
    return {};
  }

  c.sizes = {input.sym_size(0), transposed ? weight.sym_size(1) * g.groups : weight.sym_size(0)};
  for (int64_t i = 0; i < axes; ++i) {
    const SymInt length = input.sym_size(i + 2);
    const SymInt span = (weight.sym_size(i + 2) - 1) * g.dilation[i] + 1 - 2 * g.padding[i];
    c.sizes.push_back(transposed ? (length - 1) * g.stride[i] + span + extra[i]
                                 : (length - span) / g.stride[i] + 1);
    if (!transposed) continue;
    TORCH_CHECK(c.sizes.back() >= 0, "sgemm.conv_transpose", axes, "d: got padding ", padding,
                ", but takes less: dimension ", i + 2, " of the result would be ", c.sizes.back());
    if (extra[i] >= std::max(g.stride[i], g.dilation[i]) || c.sizes.back() == 0) return {};
  }
  return c;
}

std::optional<Convolution> Layer::forward_keeping_size() const {
  const at::DimVector steps = for_each_axis(dilation, std::max<int64_t>(weight.dim() - 2, 0), 1);
  at::DimVector before;
  SymDimVector after;  // which gets the odd one
  for (size_t i = 0; i < steps.size(); ++i) {
    const int64_t total = steps[i] * (weight.sym_size(i + 2).guard_int(__FILE__, __LINE__) - 1);
    before.push_back(total / 2);
    after.push_back(total - total / 2);
  }
  Layer evenly_padded = *this;
  evenly_padded.padding = after;
  std::optional<Convolution> c = evenly_padded.forward();
  if (!c || c10::multiply_integers(c->geometry.stride) != 1) return {};
  c->geometry.padding = before;
  for (int64_t dim = 2; dim < input.dim(); ++dim) c->sizes[dim] = input.sym_size(dim);
  return c;
}

Result Convolution::result() const {
  return !tensors[0].defined()   ? Result::kOutput
         : !tensors[1].defined() ? Result::kInput
                                 : Result::kWeight;
}

at::IntArrayRef Convolution::sizes_of(Result which) const {
  return (*this)[which].defined() ? (*this)[which].sizes() : C10_AS_INTARRAYREF_SLOW(sizes);
}

SymDimVector Convolution::result_strides() const {
  SymDimVector strides(sizes.size());
  SymInt step = 1;
  const auto place = [&](size_t dim) { strides[dim] = std::exchange(step, step * sizes[dim]); };
  if (geometry.is_channels_last) place(1);
  for (size_t dim = sizes.size() - 1; dim >= 2; --dim) place(dim);
  if (!geometry.is_channels_last) place(1);
  place(0);
  return strides;
}

Tensor Convolution::new_result() const {
  return at::empty_strided_symint(sizes, result_strides(), first_operand().options());
}

Convolution Convolution::gradient_of(Result operand, const Tensor& grad) const {
  Convolution gradient{tensors, Tensor(), SymDimVector((*this)[operand].sym_sizes()), geometry};
  gradient.tensors[static_cast<int>(result())] = grad;
  gradient.tensors[static_cast<int>(operand)] = Tensor();
  return gradient;
}

void Convolution::check() const {
  const auto require = [](bool holds, const char* what) {
    TORCH_CHECK(holds, "sgemm._convolution_sum takes ", what);
  };
  require(tensors[0].defined() + tensors[1].defined() + tensors[2].defined() == 2,
          "two of the output, the input and the weight");
  for (const Tensor& x : {tensors[0], tensors[1], tensors[2], bias}) {
    require(
        !x.defined() || (x.scalar_type() == at::kFloat && x.device() == first_operand().device()),
        "float32 tensors on one device");
  }
  const at::IntArrayRef output = sizes_of(Result::kOutput), input = sizes_of(Result::kInput),
                        weight = sizes_of(Result::kWeight);
  const Geometry& g = geometry;
  const size_t axes = g.stride.size();
  require(axes >= 1 && axes <= conv::kAxes && g.padding.size() == axes &&
              g.dilation.size() == axes && output.size() == axes + 2 && input.size() == axes + 2 &&
              weight.size() == axes + 2,
          "one number of axes, from 1 to 3");
  for (size_t i = 0; i < axes; ++i) {
    require(g.stride[i] >= 1 && g.dilation[i] >= 1, "positive strides and dilations");
  }
  require(g.groups >= 1 && weight[0] % g.groups == 0 && output[0] == input[0] &&
              output[1] == weight[0] && input[1] == weight[1] * g.groups,
          "batches and channels that agree");
  require(!bias.defined() ||
              (result() != Result::kWeight && bias.dim() == 1 && bias.size(0) == sizes[1]),
          "a bias with an entry for each channel");
}

Tensor Convolution::without_terms(const Tensor& result) const {
  return bias.defined() ? result.copy_(along_channels(bias, result.dim())) : result.zero_();
}

Reason Convolution::try_ours(bool must_beat_torch, Tensor& result) const {
  const conv::Problem p = problem_of(*this);
  const Device& facts = backend().facts(first_operand().device());
  const bool is_depthwise_weight = p.result == Result::kWeight && conv::is_depthwise(p);
  const std::optional<pointwise::Matrices> matrices =
      is_depthwise_weight ? std::nullopt : pointwise::as_product(p, facts);
  if (is_depthwise_weight) {
    if (!backend().decide(Decision::kTakeDepthwise, beats_cudnn(p, facts))) return kDepthwise;
  } else if (must_beat_torch && matrices) {
    const auto wins = [&] { return is_clear_win(pointwise::sizes_of(p, *matrices), facts); };
    if (const Reason reason = judge_product(facts, wins)) return reason;
  } else if (must_beat_torch && !backend().decide(Decision::kTake, beats_cudnn(p, facts))) {
    return why_lost(Op::kConvolution, facts, kThinOrSmall);
  }
  const Tensor d = new_result();
  const bool had_room = matrices ? pointwise::multiply(*this, *matrices, d)
                                 : launch_into(d, *this, conv::with_small_filter(p));
  if (!had_room) return kNoWorkspace;
  result = d;
  return kTaken;
}

}  // namespace sgemm
