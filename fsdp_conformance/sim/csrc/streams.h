// Streams and events. Kernels run at once, so these only write the order they would impose into the trace.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "memory.h"

namespace sim {

// An event is the time of its recording in nanoseconds, made unique. So it needs no memory of its own.
using EventId = int64_t;

inline EventId record_event(Lane lane) {
  static std::atomic<EventId> last{0};
  EventId now = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  EventId previous = last.load();
  EventId event = 0;
  do {
    event = std::max(now, previous + 1);
  } while (!last.compare_exchange_weak(previous, event));
  trace.add("record", event, lane);
  return event;
}

inline void wait_event(Lane lane, EventId event) { trace.add("wait", event, lane); }

inline void wait_lane(Lane waiter, Lane awaited) {
  if (trace.on()) wait_event(waiter, record_event(awaited));
}

struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(Device device) const override { current_device = checked_index(device.index()); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    return {kSim, std::exchange(current_device, checked_index(device.index()))};
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return make_stream(device.index(), 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> next_id{1};
    return make_stream(device.index(), next_id++);
  }

  Stream exchangeStream(Stream stream) const override {
    DeviceIndex index = checked_index(stream.device_index());
    return make_stream(index, std::exchange(current_stream_ids[index], stream.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(record_event(lane_of(stream)));
  }

  void block(void* event, const Stream& stream) const override { wait_event(lane_of(stream), id_of(event)); }
  void synchronizeEvent(void* event) const override { wait_event(kHost, id_of(event)); }
  void synchronizeStream(const Stream& stream) const override { wait_lane(kHost, lane_of(stream)); }
  void synchronizeDevice(DeviceIndex device) const override {
    trace.add("synchronize", checked_index(device));
  }

  // A query that answers "done" tells the host as much as waiting does.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    device_allocator->recordStream(pointer, stream);
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return (id_of(end) - id_of(start)) / 1e6;
  }

 private:
  static EventId id_of(void* event) { return reinterpret_cast<EventId>(event); }
};

}  // namespace sim
