// Spreads a binding's work over OpenMP's threads. torch uses the same ones between two calls, where
// threads of our own would compete with them for the cores.
#pragma once

#include "arguments.h"

namespace weighbridge {

// Calls work(task) for each task below `tasks`. `work` must not throw.
template <class Work>
void for_each_task(size_t tasks, int threads, Work work) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1 && tasks > 1)
  for (size_t task = 0; task < tasks; ++task) work(task);
}

// Calls work(begin, end) for ranges of at most `step` that cover [0, count).
template <class Work>
void for_each_range(size_t count, size_t step, int threads, Work work) {
  for_each_task(block_count(count, step), threads, [&](size_t task) {
    const size_t begin = task * step;
    work(begin, count - begin < step ? count : begin + step);
  });
}

}  // namespace weighbridge
