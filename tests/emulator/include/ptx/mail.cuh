#pragma once

#include "ptx/barrier.cuh"

namespace sgemm {

struct alignas(8) Letter {
  float value;
  unsigned stamp;
};

inline void post(Letter& to, Letter letter) {
  to = letter;
  emulator::wake_other_blocks();
}

inline Letter peek(const Letter& at) { return at; }
inline void wait_for_mail() { emulator::wait_for_other_blocks(); }

}  // namespace sgemm
