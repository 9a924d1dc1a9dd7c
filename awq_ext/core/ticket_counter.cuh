// The counter from which persistent blocks draw their next piece of work.
#pragma once

#include "ptx/flag.cuh"

namespace awq {

// It lies in the first 16 bytes of a workspace, which nobody clears. So one block sets it and then a flag,
// and another erases the flag once nobody needs it.
class TicketCounter {
 public:
  AWQ_DEVICE TicketCounter(void* workspace, uint64_t stamp)
      : flag_(static_cast<uint64_t*>(workspace)), stamp_(stamp) {}

  // These are for one thread.
  AWQ_DEVICE void open() const {
    *counter() = 0;
    ptx::set_flag(flag_, stamp_);
  }

  AWQ_DEVICE bool is_open() const { return ptx::is_flag_set(flag_, stamp_); }
  AWQ_DEVICE void await_opening() const { ptx::wait_for_flag(flag_, stamp_); }
  AWQ_DEVICE int draw() const { return atomicAdd(counter(), 1); }
  AWQ_DEVICE void close() const { ptx::set_flag(flag_, 0); }

 private:
  AWQ_DEVICE uint32_t* counter() const { return reinterpret_cast<uint32_t*>(flag_ + 1); }

  uint64_t* flag_;
  uint64_t stamp_;
};

}  // namespace awq
