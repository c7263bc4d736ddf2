// Logs that Python switches on and later takes away as one JSON array.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "device.h"

namespace sim {

class JsonArray {
 public:
  template <class... Items>
  static JsonArray of(const Items&... items) {
    JsonArray array;
    (array.add(items), ...);
    return array;
  }

  static JsonArray of_integers(c10::IntArrayRef values) {
    JsonArray array;
    for (int64_t value : values) array.add(value);
    return array;
  }

  void add(int64_t value) { next() += std::to_string(value); }
  // Only operator names and keywords come here, and they need no escaping.
  void add(std::string_view name) { next().append("\"").append(name).append("\""); }
  void add(const JsonArray& array) { next().append("[").append(array.items_).append("]"); }

  bool empty() const { return items_.empty(); }
  std::string text() const { return "[" + items_ + "]"; }

 private:
  std::string& next() { return items_.empty() ? items_ : items_ += ','; }

  std::string items_;
};

class Log {
 public:
  bool on() const { return on_.load(std::memory_order_relaxed); }

  void start(const char* name) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(!on(), name, " is already active in this process, and cannot be nested");
    entries_ = {};
    on_ = true;
  }

  std::string stop() {
    std::lock_guard lock(mutex_);
    on_ = false;
    return std::exchange(entries_, {}).text();
  }

  template <class... Items>
  void add(const Items&... items) {
    if (on()) append(JsonArray::of(items...));
  }

 private:
  void append(const JsonArray& entry) {
    std::lock_guard lock(mutex_);
    entries_.add(entry);
  }

  std::atomic<bool> on_{false};
  std::mutex mutex_;
  JsonArray entries_;
};

// Leaked on purpose, like all state here: tensors are still freed after static destructors have run.
inline Log& trace = *new Log;       // Read by happens_before.py.
inline Log& kernel_log = *new Log;  // Read by kernel_counts.py.

}  // namespace sim
