// Streams and events, as PyTorch asks for them.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace sim {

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
  void synchronizeDevice(DeviceIndex device) const override { synchronize_device(checked_index(device)); }

  // A query that answers "done" tells the host as much as waiting does.
  bool queryEvent(void* event) const override {
    if (is_pending(id_of(event))) return false;
    synchronizeEvent(event);
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    if (is_busy(lane_of(stream))) return false;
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
