// Events, and in deferred mode the work that each stream has yet to do. A thread for each busy stream does it.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <set>
#include <thread>

#include "ledger.h"

extern "C" {
int PyGILState_Check();
struct _ts* PyEval_SaveThread();
void PyEval_RestoreThread(struct _ts*);
}

namespace sim {

// An event is the time of its recording in nanoseconds, made unique. So it needs no memory of its own.
using EventId = int64_t;
using Task = std::function<void()>;
using Clock = std::chrono::steady_clock;

// What a thread is for. It carries out a stream's work or a communicator's, or else it is the program's own.
enum class Role { kHost, kStream, kTransfer };
inline thread_local Role role = Role::kHost;

struct Wait {
  Role role;
  std::function<bool()> is_over;
};

struct Queues {
  std::atomic<bool> on{false};
  std::mutex mutex;
  std::condition_variable changed;
  std::map<Lane, std::deque<Task>> busy;
  std::set<EventId> pending;
  std::string failure;  // Of a deferred kernel. As on a GPU, the host hears of it when it next waits.

  std::list<Wait> waits;
  std::map<EventId, EventId> transfers;     // From the end of each unfinished collective to its start.
  std::multiset<Clock::time_point> alarms;  // Of the sleeping streams, on a clock that is `skipped` ahead.
  Clock::duration skipped{};
  std::condition_variable quieter;
};
inline Queues& queues = *new Queues;

inline bool defers() { return queues.on.load(std::memory_order_relaxed); }

inline bool is_busy(Lane lane) {
  if (!defers()) return false;
  std::lock_guard lock(queues.mutex);
  return queues.busy.count(lane);
}

inline bool is_pending(EventId event) {
  if (!defers()) return false;
  std::lock_guard lock(queues.mutex);
  return queues.pending.count(event);
}

inline void work_off(Lane lane) {
  role = Role::kStream;
  at::init_num_threads();
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::unique_lock lock(queues.mutex);
  for (auto& tasks = queues.busy[lane]; !tasks.empty();) {
    Task task = std::move(tasks.front());
    tasks.pop_front();
    lock.unlock();
    try {
      task();
    } catch (const std::exception& error) {
      std::lock_guard relock(queues.mutex);
      queues.failure = error.what();
    }
    task = nullptr;
    lock.lock();
  }
  queues.busy.erase(lane);
  queues.changed.notify_all();
  queues.quieter.notify_all();
}

inline void defer(Lane lane, Task task) {
  std::lock_guard lock(queues.mutex);
  bool idle = !queues.busy.count(lane);
  queues.busy[lane].push_back(std::move(task));
  if (idle) std::thread(work_off, lane).detach();
}

inline void run_on(Lane lane, Task task) { is_busy(lane) ? defer(lane, std::move(task)) : task(); }

// Collectives are carried out by Python threads, so nobody may wait with the interpreter's lock.
template <class Condition>
void block_until(Condition&& holds) {
  auto* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  {
    std::unique_lock lock(queues.mutex);
    auto wait = queues.waits.insert(queues.waits.end(), {role, holds});
    queues.quieter.notify_all();
    queues.changed.wait(lock, holds);
    queues.waits.erase(wait);
  }
  if (python) PyEval_RestoreThread(python);
}

inline void raise_failure() {
  std::lock_guard lock(queues.mutex);
  std::string failure = std::exchange(queues.failure, {});
  TORCH_CHECK(failure.empty(), "sim: deferred work failed: ", failure);
}

inline EventId new_event() {
  static std::atomic<EventId> last{0};
  EventId now = std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  EventId previous = last.load();
  EventId event = 0;
  do {
    event = std::max(now, previous + 1);
  } while (!last.compare_exchange_weak(previous, event));
  return event;
}

// An event that has not happened until `close_event`.
inline EventId open_event() {
  EventId event = new_event();
  std::lock_guard lock(queues.mutex);
  queues.pending.insert(event);
  return event;
}

inline void close_event(EventId event, std::string failure = {}) {
  std::lock_guard lock(queues.mutex);
  queues.pending.erase(event);
  queues.transfers.erase(event);
  if (!failure.empty()) queues.failure = std::move(failure);
  queues.changed.notify_all();
}

inline void await_event(EventId event) {
  block_until([event] { return !queues.pending.count(event); });
}

inline EventId record_event(Lane lane) {
  bool later = is_busy(lane);
  EventId event = later ? open_event() : new_event();
  if (later) defer(lane, [event] { close_event(event); });
  trace.add("record", event, lane);
  return event;
}

inline void wait_event(Lane lane, EventId event) {
  trace.add("wait", event, lane);
  if (lane == kHost) ledger.add(Ledger::kCatchUp, -1, event);
  if (is_pending(event)) lane == kHost ? await_event(event) : defer(lane, [event] { await_event(event); });
  if (defers() && lane == kHost) raise_failure();
}

inline void wait_lane(Lane waiter, Lane awaited) {
  if (trace.on() || ledger.on() || defers()) wait_event(waiter, record_event(awaited));
}

inline void synchronize_device(DeviceIndex device) {
  trace.add("synchronize", device);
  if (ledger.on()) ledger.add(Ledger::kCatchUp, -1, new_event());
  if (!defers()) return;
  block_until([device] {
    return std::none_of(queues.busy.begin(), queues.busy.end(),
                        [&](const auto& queue) { return queue.first % kDeviceCount == device; });
  });
  raise_failure();
}

// Then nothing can happen before the first sleeper wakes, so the time until then changes no order.
inline bool only_sleep_is_left() {
  size_t hosts = 0, streams = queues.alarms.size();
  for (const Wait& wait : queues.waits) {
    if (wait.is_over()) return false;
    hosts += wait.role == Role::kHost;
    streams += wait.role == Role::kStream;
  }
  auto has_started = [](const auto& transfer) { return !queues.pending.count(transfer.second); };
  return hosts && streams == queues.busy.size() && std::ranges::none_of(queues.transfers, has_started);
}

inline void sleep_for(Clock::duration span) {
  std::unique_lock lock(queues.mutex);
  auto alarm = queues.alarms.insert(Clock::now() + queues.skipped + span);
  queues.quieter.notify_all();
  for (auto now = Clock::now(); now + queues.skipped < *alarm; now = Clock::now()) {
    if (alarm == queues.alarms.begin() && only_sleep_is_left())
      queues.skipped = *alarm - now;
    else
      queues.quieter.wait_until(lock, *alarm - queues.skipped);
  }
  queues.alarms.erase(alarm);
  queues.quieter.notify_all();
}

inline void sleep_on_current_stream(double seconds) {
  auto span = std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  if (defers()) defer(current_lane(), [span] { sleep_for(span); });
}

}  // namespace sim
