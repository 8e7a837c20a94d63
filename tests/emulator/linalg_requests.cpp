#include "linalg_requests.h"

#include "linalg/linalg.h"
#include "linalg/panels.h"
#include "operand.h"

namespace emulator {
namespace {

// Its entries hold the bits of integers, with a row for each matrix.
sgemm::linalg::Pivots pivots_in(const Operand& x) {
  return {reinterpret_cast<int*>(x.output().data), x.output().row_stride};
}

}  // namespace

void serve_linalg(const std::string& request, const sgemm::Device& device) {
  using namespace sgemm::linalg;
  const sgemm::Context context{device, nullptr};
  if (request == "substitute") {
    const bool is_upper = read_integer(), is_unit = read_integer();
    const Operand triangle, x;
    launch_substitution({x.batch, x.rows, x.cols, triangle.input(), x.output(), is_upper, is_unit},
                        context);
    x.send();
  }
  if (request == "factor") {  // `info` holds the bits of integers
    const int64_t first_row = read_integer(), wants_info = read_integer();
    const Operand matrix, info;
    launch_cholesky({matrix.batch, matrix.rows, matrix.output(),
                     reinterpret_cast<int*>(info.output().data), first_row},
                    context);
    (wants_info ? info : matrix).send();
  }
  if (request == "copy") {
    const auto part = static_cast<Part>(read_integer());
    const Operand from, to, info;
    const auto* failed = info.cols ? reinterpret_cast<const int*>(info.input().data) : nullptr;
    launch_copy({to.batch, to.rows, to.cols, from.cols ? from.input() : sgemm::Input{}, to.output(),
                 part, failed},
                context);
    to.send();
  }
  if (request == "lu panel") {
    const int64_t first = read_integer(), cols = read_integer();
    const Operand matrix, pivots, info;
    const LuPanel panel{matrix.batch,      matrix.rows,         first, cols, matrix.output(),
                        pivots_in(pivots), pivots_in(info).data};
    const Allocation mail(workspace_bytes(panel, device));
    launch_lu_panel(panel, {device, nullptr, {}, {}, mail.data()});
    for (const Operand* result : {&matrix, &pivots, &info}) result->send();
  }
  if (request == "swap") {
    const int64_t first = read_integer(), end = read_integer();
    const bool is_backward = read_integer();
    const Operand x, pivots;
    launch_row_swaps(
        {x.batch, x.rows, x.cols, x.output(), pivots_in(pivots), first, end, is_backward}, context);
    x.send();
  }
  if (request == "qr panel") {
    const int64_t first = read_integer();
    const Operand matrix, r, taus, triangle;
    const QrPanel panel{matrix.batch,    matrix.rows, first,         triangle.rows,
                        matrix.output(), r.output(),  taus.output(), triangle.output()};
    const Allocation mail(workspace_bytes(panel, device));
    launch_qr_panel(panel, {device, nullptr, {}, {}, mail.data()});
    for (const Operand* result : {&matrix, &r, &taus, &triangle}) result->send();
  }
}

}  // namespace emulator
