// Work sharing on torch's own threads. Kernels cut their work by its size alone and merge the parts in a fixed order,
// so that no result depends on the number of threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

namespace fastproto {

// torch_parallel_for of torch's stable C interface. Python sets it; until then work runs on the calling thread.
using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
inline ParallelFor parallel_for = nullptr;

class Queue {
 public:
  explicit Queue(int64_t tasks) : tasks_(tasks) {}
  bool next(int64_t& task) { return (task = taken_.fetch_add(1, std::memory_order_relaxed)) < tasks_; }

 private:
  const int64_t tasks_;
  std::atomic<int64_t> taken_{0};
};

// Calls work(queue) once on each thread, which can so keep its scratch space from task to task.
template <class Work>
void on_threads(int64_t tasks, Work work) {
  Queue queue(tasks);
  if (tasks <= 0) return;
  if (tasks == 1 || !parallel_for) return work(queue);
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  auto guarded = [&] {
    try {
      work(queue);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  parallel_for(0, tasks, 1, [](int64_t, int64_t, void* call) { (*static_cast<decltype(guarded)*>(call))(); }, &guarded);
  if (error) std::rethrow_exception(error);
}

template <class Work>
void for_each_task(int64_t tasks, Work work) {
  on_threads(tasks, [&](Queue& queue) {
    for (int64_t task; queue.next(task);) work(task);
  });
}

}  // namespace fastproto
