#pragma once

namespace sgemm {

template <int kRegisters>
void shrink_registers_to() {}

template <int kRegisters>
void grow_registers_to() {}

}  // namespace sgemm
