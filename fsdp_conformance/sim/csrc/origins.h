// The Python line that made each allocation, while someone asks for that.
#pragma once

#include <map>

#include "log.h"

namespace sim {

class Origins {
 public:
  void start(int64_t locator_address) {
    std::lock_guard lock(mutex_);
    locate_ = reinterpret_cast<int64_t (*)()>(locator_address);
    live_.clear();
    at_peak_.clear();
    bytes_ = peak_ = 0;
  }

  // Takes the GIL, so no lock may be held here. Negative if nobody asks.
  int64_t current_line() const {
    auto* locate = locate_.load();
    return locate ? locate() : -1;
  }

  void note(int64_t block, int64_t size, int64_t line) {
    if (line < 0) return;
    std::lock_guard lock(mutex_);
    live_[block] = {size, line};
    bytes_ += size;
  }

  void forget(int64_t block) {
    if (!locate_.load()) return;
    std::lock_guard lock(mutex_);
    auto found = live_.find(block);
    if (found == live_.end()) return;
    note_peak();
    bytes_ -= found->second.first;
    live_.erase(found);
  }

  void reset_peak() {
    std::lock_guard lock(mutex_);
    peak_ = 0;
  }

  // Pairs of bytes and line.
  std::string describe(bool at_peak) {
    std::lock_guard lock(mutex_);
    note_peak();
    JsonArray blocks;
    for (const auto& [_, block] : at_peak ? at_peak_ : live_) blocks.add(JsonArray::of(block.first, block.second));
    return blocks.text();
  }

 private:
  void note_peak() {
    if (bytes_ <= peak_) return;
    peak_ = bytes_;
    at_peak_ = live_;
  }

  std::atomic<int64_t (*)()> locate_{nullptr};
  std::mutex mutex_;
  std::map<int64_t, std::pair<int64_t, int64_t>> live_, at_peak_;
  int64_t bytes_ = 0, peak_ = 0;
};
inline Origins& origins = *new Origins;

}  // namespace sim
