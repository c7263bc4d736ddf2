// In deferred mode freed memory is used again, by the rules of CUDA's caching allocator.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <list>

#include "queues.h"

namespace sim {

class Pools {
 public:
  // `uses` must have happened before the memory goes out again.
  void give_back(Storage memory, Lane home, std::vector<EventId> uses) {
    std::lock_guard lock(mutex_);
    free_[home].push_front({std::move(memory), std::move(uses)});
  }

  // The smallest that fits, of those that were allocated on this stream. Null if there is none.
  Storage take(size_t size, Lane home) {
    std::lock_guard lock(mutex_);
    auto& pool = free_[home];
    auto best = pool.end();
    for (auto entry = pool.begin(); entry != pool.end(); ++entry) {
      size_t room = entry->memory.nbytes();
      bool better = room >= size && (best == pool.end() || room < best->memory.nbytes());
      if (better && std::none_of(entry->uses.begin(), entry->uses.end(), is_pending)) best = entry;
    }
    if (best == pool.end()) return {};
    Storage memory = std::move(best->memory);
    pool.erase(best);
    return memory;
  }

 private:
  struct Entry {
    Storage memory;
    std::vector<EventId> uses;
  };

  std::mutex mutex_;
  std::map<Lane, std::list<Entry>> free_;
};
inline Pools& pools = *new Pools;

// The first bytes of `memory`, which stays alive with them.
inline Storage start_of(const Storage& memory, size_t size) {
  c10::DataPtr pointer(
      memory.mutable_data(), new Storage(memory), [](void* owner) { delete static_cast<Storage*>(owner); },
      Device(c10::kCPU));
  return Storage(Storage::use_byte_size_t(), size, std::move(pointer), c10::GetCPUAllocator(), /*resizable=*/true);
}

}  // namespace sim
