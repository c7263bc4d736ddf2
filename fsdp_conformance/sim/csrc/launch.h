// Tells the trace and the kernel log what one operation read and wrote.
#pragma once

#include <algorithm>

#include "memory.h"

namespace sim {

// Set by Python while it traces: returns a number for the source line that is running.
inline std::atomic<int64_t (*)()> locate_source{nullptr};

// The bytes of a view, as [offset, length of a run, count, stride, count, stride, ...].
inline JsonArray region_of(const Tensor& tensor) {
  int64_t item = tensor.itemsize();
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> strides_and_counts;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0)
      strides_and_counts.emplace_back(tensor.stride(dim) * item, tensor.size(dim));
  }
  std::sort(strides_and_counts.begin(), strides_and_counts.end());
  int64_t run = item;
  auto dim = strides_and_counts.begin();
  for (; dim != strides_and_counts.end() && dim->first <= run; ++dim) run += dim->first * (dim->second - 1);
  auto region = JsonArray::of(tensor.storage_offset() * item, run);
  for (; dim != strides_and_counts.end(); ++dim) {
    region.add(dim->second);
    region.add(dim->first);
  }
  return region;
}

class Launch {
 public:
  Launch(std::string_view op, Lane lane) : op_(op), lane_(lane) {}

  Launch& touches(const Tensor& tensor, bool write) {
    if (!trace.on()) return *this;
    Block* block = block_of(tensor);
    if (block && tensor.numel()) accesses_.add(JsonArray::of(block->id, write, region_of(tensor)));
    return *this;
  }

  Launch& reads(const Tensor& tensor) { return touches(tensor, false); }
  Launch& writes(const Tensor& tensor) { return touches(tensor, true); }

  Launch& touches_start_of(const Block& block, size_t size, bool write) {
    if (trace.on()) accesses_.add(JsonArray::of(block.id, write, JsonArray::of(int64_t(0), int64_t(size))));
    return *this;
  }

  // Takes the GIL to find the source line, so no lock may be held here.
  void submit() {
    if (accesses_.empty()) return;
    auto* locate = locate_source.load();
    if (locate) trace.add("launch", op_, lane_, locate(), accesses_);
  }

 private:
  std::string_view op_;
  Lane lane_;
  JsonArray accesses_;
};

inline JsonArray shapes_of(c10::ArrayRef<IValue> values) {
  JsonArray shapes;
  for (const IValue& value : values)
    for_each_tensor(value, [&](const Tensor& tensor) { shapes.add(JsonArray::of_integers(tensor.sizes())); });
  return shapes;
}

inline void count_kernel(std::string_view op, c10::ArrayRef<Tensor> inputs, const Tensor& output) {
  if (!kernel_log.on()) return;
  kernel_log.add(op, shapes_of({IValue(inputs)}), shapes_of({IValue(output)}));
}

}  // namespace sim
