#include "ptx/box_copy.cuh"

namespace sgemm {

TensorMap tensor_map(Input matrices, int64_t batch, int64_t rows, int64_t cols, Box box) {
  if (!matrices.has_aligned_rows() || matrices.row_stride < cols) {
    emulator::fault("a tensor map's rows are misaligned or overlap");
  }
  const MappedMatrices mapped{matrices, matrices.batch_stride ? batch : 1, rows, cols, box};
  TensorMap map{};
  std::memcpy(&map, &mapped, sizeof mapped);
  return map;
}

}  // namespace sgemm
