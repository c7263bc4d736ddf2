// Copies, with CUDA's rules for when the host waits.
#pragma once

#include "alias.h"
#include "launch.h"
#include "rules.h"
#include "streams.h"
#include "values.h"

namespace sim {

constexpr std::string_view kCopy = "aten::copy_";

// Whether the device can reach `host` by itself. Otherwise the host moves the data through a staging buffer.
inline bool is_direct_transfer(const Tensor& host, const Tensor& device) {
  if (!is_pinned(host) || host.numel() != device.numel()) return false;
  bool same_layout = host.dtype() == device.dtype() && host.strides() == device.strides() &&
                     host.is_non_overlapping_and_dense();
  return same_layout || host.is_contiguous();
}

inline void trace_upload(const Tensor& from, const Tensor& to, bool non_blocking) {
  Lane lane = current_lane(to.device().index());
  if (is_direct_transfer(from, to)) {
    Launch(kCopy, lane).reads(from).writes(to).submit();
  } else {
    Launch(kCopy, kHost).reads(from).submit();
    Launch(kCopy, lane).writes(to).submit();
  }
  if (!non_blocking) wait_lane(kHost, lane);
}

inline void trace_download(const Tensor& from, const Tensor& to, bool non_blocking) {
  Lane lane = current_lane(from.device().index());
  if (is_direct_transfer(to, from)) {
    Launch(kCopy, lane).reads(from).writes(to).submit();
    if (!non_blocking) wait_lane(kHost, lane);
  } else {
    Launch(kCopy, lane).reads(from).submit();
    wait_lane(kHost, lane);
    Launch(kCopy, kHost).writes(to).submit();
  }
}

// Between two devices the copy runs on the source's stream, fenced against the destination's.
inline void trace_device_copy(const Tensor& from, const Tensor& to) {
  Lane source = current_lane(from.device().index());
  Lane destination = current_lane(to.device().index());
  if (source != destination) wait_lane(source, destination);
  Launch(kCopy, source).reads(from).writes(to).submit();
  if (source != destination) wait_lane(destination, source);
}

inline void copy_in_turn(const Tensor& from, const Tensor& to, bool non_blocking) {
  Lane lane = current_lane((is_sim(from) ? from : to).device().index());
  Lane destination = is_sim(to) ? current_lane(to.device().index()) : lane;
  bool staged_upload = !is_sim(from) && !is_direct_transfer(from, to);
  bool staged_download = !is_sim(to) && !is_direct_transfer(to, from);
  bool blocks_host = staged_download || (!non_blocking && !(is_sim(from) && is_sim(to)));
  if (blocks_host) {
    wait_lane(kHost, lane);
    cpu_alias(to).copy_(cpu_alias(from));
    return;
  }
  if (lane != destination) wait_lane(lane, destination);
  run_on(lane, [target = cpu_alias(to), source = staged_upload ? from.detach().clone() : cpu_alias(from)] {
    target.copy_(source);
  });
  if (lane != destination) wait_lane(destination, lane);
}

inline Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  check_backed(from, kCopy);
  check_backed(to, kCopy);
  if (is_dataless()) {
    ledger.launches++;
    pass_values(to, from);
  } else if (defers()) {
    copy_in_turn(from, to, non_blocking);
  } else {
    cpu_alias(to).copy_(cpu_alias(from));
  }
  count_kernel(kCopy, {to, from}, to);
  if (is_sim(to) && to.dim() == 0 && is_assigned_number(from)) wait_lane(kHost, current_lane(to.device().index()));
  if (!(trace.on() || ledger.on()) || to.numel() == 0) return to;
  if (!is_sim(from)) {
    trace_upload(from, to, non_blocking);
  } else if (!is_sim(to)) {
    trace_download(from, to, non_blocking);
  } else {
    trace_device_copy(from, to);
  }
  return to;
}

}  // namespace sim
