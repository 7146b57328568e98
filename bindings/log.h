// Forwards the core's log records to Python's "commlib" logger.
//
// The core's threads must never wait for the GIL, so they only queue a record. Two threads exist
// while there are records: one takes the GIL and calls the logger, and the other prints the records
// on stderr if the first makes no progress. Whichever removes a record from the queue emits it.
#pragma once

#include <atomic>
#include <cstdint>

namespace commlib::python {

// For commlib_config.log. Any thread may call it, with or without the GIL.
void queue_log_record(void* context, int32_t level, int32_t rank, const char* message);

// The rest need the GIL.

// Call it before the first record.
void start_log_forwarding();
// Call it before the interpreter is finalized. Later records go straight to stderr.
void stop_log_forwarding();

inline std::atomic<bool> has_log_records = false;
void wait_for_log_records();

// Waits until the queued records are emitted, so that a process that ends next loses none.
inline void flush_log() {
  if (has_log_records.load(std::memory_order_relaxed)) wait_for_log_records();
}

}  // namespace commlib::python
