// Serves the requests of convolution.py.
#include <cstdio>

#include "conv/geometry.cuh"
#include "conv/panels.h"
#include "requests.h"

namespace emulator {
namespace {

using namespace sgemm::conv;
using sgemm::Device;

// Arrives as its memory from the first entry to the last, and then its five strides.
struct Tensor {
  const Operand memory;
  const Strided view{memory.cols ? memory.output().data : nullptr,
                     read_integer(),
                     read_integer(),
                     {read_integer(), read_integer(), read_integer()}};
};

Problem read_sizes() {
  Problem p{static_cast<Result>(read_integer()), read_integer(), read_integer(), read_integer(),
            read_integer()};
  for (Axis& x : p.axes) {
    x = {read_integer(), read_integer(), read_integer(),
         read_integer(), read_integer(), read_integer()};
  }
  return p;
}

void print_needs() {
  const Device device = emulated_device(read_integer());
  const size_t cap = read_integer();
  const Problem p = read_sizes();
  const std::optional<size_t> bytes = workspace_bytes(p, cap, device);
  std::printf("(%s, %d)\n", bytes ? std::to_string(*bytes).c_str() : "None",
              reaches_every_input(p));
}

void convolve() {
  const Device device = emulated_device(read_integer());
  const size_t cap = read_integer();
  Problem p = read_sizes();
  const Tensor output, input, weight, bias;
  p.output = output.view, p.input = input.view, p.weight = weight.view;
  p.bias = bias.view.data, p.bias_stride = bias.view.outer_stride;
  const Allocation workspace(workspace_bytes(p, cap, device).value());
  launch_convolution(p, cap, {device, nullptr, {}, {}, workspace.data()});
  const Tensor* by_result[] = {&output, &input, &weight};
  by_result[static_cast<int>(p.result)]->memory.send();
}

// Prints, as offsets from `origin`, each term's output, input and weight, and each input that has
// a place on the line of points. There is one channel.
void print_places(const Problem& p, int cuts, const float* origin) {
  if (const std::optional<Halved> halved = cuts ? halve(p) : std::nullopt) {
    print_places(halved->first, cuts - 1, origin);
    return print_places(halved->second, cuts - 1, origin);
  }
  const Geometry geometry(p);
  const Matrix output = geometry.output(), input = geometry.input(), weight = geometry.weight();
  const Lattice shifts = geometry.shifts();
  for (unsigned point = 0; point < input.points.count; ++point) {
    for (unsigned phase = 0; phase < input.channels.count; ++phase) {
      if (const float* x = input.entry(0, point, phase)) std::printf("%td, ", x - origin);
      for (unsigned shift = 0; shift < shifts.count; ++shift) {
        const float *y = output.entry(0, point, 0), *w = weight.entry(0, shift, phase);
        const float* x = input.entry(0, point + shifts.place(shift).offset, phase);
        if (y && x && w) std::printf("(%td, %td, %td), ", y - origin, x - origin, w - origin);
      }
    }
  }
}

// Nothing is read, so the three tensors share one origin and their strides.
void list_places() {
  static float origin[1];
  const int cuts = read_integer();
  Problem p = read_sizes();
  p.output = p.input = p.weight = {origin, 1'000'000, 0, {10'000, 100, 1}};
  std::printf("(%d, [", reaches_every_input(p));
  print_places(p, cuts, origin);
  std::printf("])\n");
}

const Requests kRequests{{"convolution needs", print_needs},
                         {"convolution", convolve},
                         {"convolution places", list_places}};

}  // namespace
}  // namespace emulator
