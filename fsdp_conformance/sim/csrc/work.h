// The handle of a collective, with NCCL's meaning: wait() orders the current stream and not the host.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "launch.h"
#include "streams.h"

namespace sim {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class Work final : public c10d::Work {
 public:
  // `transfer` is the transport's handle if the data is still on its way, as with isend and irecv.
  Work(Stream stream, std::vector<Tensor> stash, std::vector<Tensor> outputs, WorkPtr transfer)
      : lane_(lane_of(stream)),
        end_(record_event(lane_)),
        stash_(std::move(stash)),
        transfer_(std::move(transfer)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector<Device>{stream.device()})),
        device_(stream.device_index()) {
    c10::StreamGuard guard(stream);
    future_->markCompleted(IValue(std::move(outputs)));
  }

  // If nobody waits, NCCL's watchdog holds the tensors until the collective has ended.
  ~Work() override {
    for (const Tensor& tensor : stash_) record_on(block_of(tensor), lane_);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    finish_transfer(timeout);
    synchronize();
    if (timeout != kNoTimeout) wait_event(kHost, end_);
    return true;
  }

  void synchronize() override {
    wait_event(current_lane(device_), end_);
    stash_.clear();
  }

  void blockCurrentStream() override { wait(kNoTimeout); }

  bool isCompleted() override {
    finish_transfer(kNoTimeout);
    if (is_pending(end_)) return false;
    wait_event(kHost, end_);
    return true;
  }

  bool isSuccess() const override { return true; }
  std::vector<Tensor> result() override { return future_->value().toTensorVector(); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    finish_transfer(kNoTimeout);
    return future_;
  }

 private:
  void finish_transfer(std::chrono::milliseconds timeout) {
    if (WorkPtr transfer = std::exchange(transfer_, {})) transfer->wait(timeout);
  }

  Lane lane_;
  EventId end_;
  std::vector<Tensor> stash_;  // Kept from the allocator until a stream has waited.
  WorkPtr transfer_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  DeviceIndex device_;
};

// The group's own stream, once it has caught up with the current one; or the current one if `id` is absent.
inline Stream stream_for_collective(int64_t device, std::optional<int64_t> id) {
  Stream stream = id ? make_stream(device, *id) : current_stream(device);
  if (id) wait_lane(lane_of(stream), current_lane(device));
  return stream;
}

// For deferred mode. The first event happens when the stream gets here. It goes on when the second is closed.
inline std::tuple<EventId, EventId> hold_stream(int64_t device, std::optional<int64_t> stream_id) {
  Lane lane = lane_of(stream_for_collective(device, stream_id));
  EventId start = record_event(lane), end = open_event();
  wait_event(lane, end);
  std::lock_guard lock(queues.mutex);
  queues.transfers[end] = start;
  return {start, end};
}

// For the thread that carries out a communicator's collectives.
inline void await_start(EventId start) {
  role = Role::kTransfer;
  await_event(start);
}

// NCCL runs the collectives of one communicator in the order of their issue, whatever their streams.
inline EventId exchange_last_of(const std::string& communicator, EventId end) {
  static auto& mutex = *new std::mutex;
  static auto& last = *new std::map<std::string, EventId>;
  std::lock_guard lock(mutex);
  return std::exchange(last[communicator], end);
}

inline WorkPtr launch_collective(std::string op, std::vector<Tensor> inputs, std::vector<Tensor> outputs,
                                 int64_t device, std::optional<int64_t> stream_id,
                                 std::optional<WorkPtr> transfer, std::string communicator) {
  Stream stream = stream_for_collective(device, stream_id);
  bool in_order = trace.on() && !communicator.empty();
  if (in_order) wait_event(lane_of(stream), exchange_last_of(communicator, 0));
  Launch launch(op, lane_of(stream));
  for (const Tensor& input : inputs) launch.reads(input);
  for (const Tensor& output : outputs) launch.writes(output);
  launch.submit();
  if (in_order) exchange_last_of(communicator, record_event(lane_of(stream)));
  std::vector<Tensor> stash;
  if (stream_id) {
    stash = std::move(inputs);
    stash.insert(stash.end(), outputs.begin(), outputs.end());
  }
  return c10::make_intrusive<Work>(stream, std::move(stash), std::move(outputs),
                                   transfer.value_or(WorkPtr()));
}

// A ReduceOp reaches a Python kernel as an opaque object. This gives its kind, and PREMUL_SUM's factor.
inline std::tuple<int64_t, double, std::optional<Tensor>> describe_reduction(
    const c10::intrusive_ptr<c10d::ReduceOp>& reduction) {
  auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(reduction->supplement_.get());
  if (!factor) return {reduction->op_, 1.0, std::nullopt};
  if (factor->tensor_factor.defined()) return {reduction->op_, 1.0, factor->tensor_factor};
  return {reduction->op_, factor->double_factor, std::nullopt};
}

}  // namespace sim
