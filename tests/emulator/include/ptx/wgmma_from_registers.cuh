#pragma once

#include "ptx/wgmma.cuh"

namespace sgemm {

template <int kGroups>
void wgmma_fp16(float (&d)[kGroups][4], const uint32_t (&a)[4], emulator::Descriptor b,
                bool accumulate) {
  emulator::WgmmaOperands mine{d, kGroups, a, {}, b, accumulate};
  emulator::meet_warp(~0u, &mine, emulator::resolve_wgmma);
}

template <int kCount>
void pin_registers(uint32_t (&)[kCount][4]) {}

}  // namespace sgemm
