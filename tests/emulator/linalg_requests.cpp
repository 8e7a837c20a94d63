// Serves the requests of tests/linalg/. Each sends back the operands that its kernel writes.
#include "linalg/linalg.h"
#include "linalg/panels.h"
#include "requests.h"

namespace emulator {
namespace {

using namespace sgemm::linalg;

int* integers_in(const Operand& x) {
  return x.cols ? reinterpret_cast<int*>(x.output().data) : nullptr;
}

// It has a row for each matrix.
Pivots pivots_in(const Operand& x) { return {integers_in(x), x.output().row_stride}; }

template <class Panel>
void run_panel(void (*launch)(const Panel&, const sgemm::Context&), const Panel& panel) {
  const sgemm::Device device = emulated_device();
  const Allocation mail(workspace_bytes(panel, device));
  launch(panel, {device, nullptr, {}, {}, mail.data()});
}

void substitute() {
  const bool is_upper = read_integer(), is_unit = read_integer();
  const Operand triangle, x;
  launch_substitution({x.batch, x.rows, x.cols, triangle.input(), x.output(), is_upper, is_unit},
                      {emulated_device()});
  x.send();
}

void cholesky() {
  const int64_t first_row = read_integer();
  const Operand matrix, info;
  launch_cholesky({matrix.batch, matrix.rows, matrix.output(), integers_in(info), first_row},
                  {emulated_device()});
  matrix.send(), info.send();
}

void copy() {
  const auto part = static_cast<Part>(read_integer());
  const Operand from, to, info;
  launch_copy({to.batch, to.rows, to.cols, from.cols ? from.input() : sgemm::Input{}, to.output(),
               part, integers_in(info)},
              {emulated_device()});
  to.send();
}

void lu_panel() {
  const int64_t first = read_integer(), cols = read_integer();
  const Operand matrix, pivots, info;
  run_panel(launch_lu_panel, {matrix.batch, matrix.rows, first, cols, matrix.output(),
                              pivots_in(pivots), integers_in(info)});
  matrix.send(), pivots.send(), info.send();
}

void swap() {
  const int64_t first = read_integer(), end = read_integer();
  const bool is_backward = read_integer();
  const Operand x, pivots;
  launch_row_swaps(
      {x.batch, x.rows, x.cols, x.output(), pivots_in(pivots), first, end, is_backward},
      {emulated_device()});
  x.send();
}

void qr_panel() {
  const int64_t first = read_integer();
  const Operand matrix, r, taus, triangle;
  run_panel(launch_qr_panel, {matrix.batch, matrix.rows, first, triangle.rows, matrix.output(),
                              r.output(), taus.output(), triangle.output()});
  matrix.send(), r.send(), taus.send(), triangle.send();
}

const Requests kRequests{
    {"substitute", substitute}, {"cholesky", cholesky}, {"copy", copy},
    {"lu panel", lu_panel},     {"swap", swap},         {"qr panel", qr_panel}};

}  // namespace
}  // namespace emulator
