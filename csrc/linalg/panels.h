// The kernels of LU and QR, which plan/decompositions.h composes with products.
//
// A panel is a few whole columns. It stays in registers from its first column to its last, spread
// over as many thread blocks as its height needs, so a column costs one exchange and no launch.
#pragma once

#include <algorithm>

#include "core/kernel.h"

namespace sgemm::linalg {

constexpr int kLuPanel = 64, kQrPanel = 32;  // columns, at most

constexpr int kLuBlockRows = 512, kQrBlockRows = 1024;
constexpr int kMostPanelBlocks = 128;

inline int most_panel_blocks(const Device& device) {
  return std::min(device.sm_count - device.withheld_sms, kMostPanelBlocks);
}
inline int64_t most_lu_rows(const Device& d) { return kLuBlockRows * most_panel_blocks(d); }
inline int64_t most_qr_rows(const Device& d) { return kQrBlockRows * most_panel_blocks(d); }

// As LAPACK's: step k swaps row k with row data[k] - 1.
struct Pivots {
  int* data;
  int64_t batch_stride;
};

// LU with partial pivoting, of the matrix from the diagonal's entry `first` down, and `cols` wide.
// Of equal entries, the one that LAPACK's swaps would have put highest is the pivot. It writes
// those steps' pivots, but moves no row: only after their RowSwaps does the panel hold L and U.
struct LuPanel {
  int64_t batch, rows, first, cols;  // rows of the whole matrix, at least first + cols
  Output matrix;
  Pivots pivots;
  int* info;  // for each matrix; if it is still 0, it becomes the number of the first zero pivot
};

// Makes the swaps of the steps from `first` up to `end`. One that points outside x does nothing.
struct RowSwaps {
  int64_t batch, rows, columns;
  Output x;
  Pivots pivots;
  int64_t first, end;
  bool is_backward = false;  // the last one first, which undoes them
};

// Householder QR of the same part of a matrix, with LAPACK's signs. All that lies on and above the
// diagonal in these columns then moves to the same place in `r`. That leaves V, the reflectors
// I - tau v v^T as whole columns, with zeros above the diagonal and ones on it.
struct QrPanel {
  int64_t batch, rows, first, cols;
  Output matrix, r;
  Output taus;  // one row, in which it writes the entries from `first` on
  // Of order `cols`. It gets V^T V below the diagonal, 1 / tau on it, and anything above. With this
  // S, the product of the reflectors is I - V S^-T V^T.
  Output triangle;
};

// The Context's workspace for a panel. Only tall ones have one.
size_t workspace_bytes(const LuPanel& panel, const Device& device);
size_t workspace_bytes(const QrPanel& panel, const Device& device);

void launch_lu_panel(const LuPanel& panel, const Context& context);
void launch_row_swaps(const RowSwaps& swaps, const Context& context);
void launch_qr_panel(const QrPanel& panel, const Context& context);

}  // namespace sgemm::linalg
