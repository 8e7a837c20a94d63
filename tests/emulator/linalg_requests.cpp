#include "linalg_requests.h"

#include "linalg/linalg.h"
#include "operand.h"

namespace emulator {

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
}

}  // namespace emulator
