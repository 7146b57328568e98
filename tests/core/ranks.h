// Scenarios on the C API. Their ranks are threads, so that a sanitizer sees all of them at once.
// It knows memory by address, and so misses a race between two mappings of one shared segment.
#pragma once

#include <commlib/commlib.h>

#include <atomic>
#include <barrier>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define EXPECT(status, call) expect(status, call, #call, __FILE__, __LINE__)
#define OK(call) EXPECT(COMMLIB_OK, call)

void check(bool holds, const char* text, const char* file, int line);
void expect(commlib_status wanted, commlib_status status, const char* text, const char* file,
            int line);

struct Rank {
  int rank;
  int size;
  commlib_comm* comm;
  // Joins the threads, and gives no help to commlib.
  std::barrier<>& barrier;
  std::vector<char>& mailbox;
  std::atomic<bool> interrupted = false;

  void sync() { barrier.arrive_and_wait(); }
  int next() const { return (rank + 1) % size; }
  int previous() const { return (rank + size - 1) % size; }
};

// Defining one makes it known to main.
struct Scenario {
  Scenario(const char* name, void (*body)(Rank&), double timeout = 60);
  void (*body)(Rank&);
  double timeout;
};

using Values = std::vector<int32_t>;

// A rank's input, and the sum of those of `size` ranks.
Values input(int rank, int64_t count);
Values total(int size, int64_t count);
// The part that numpy.array_split gives to `rank`.
Values share(const Values& whole, int rank, int size);

// Describes int32 values as a tensor of one dimension. A temporary one is enough for any call.
class Tensor {
 public:
  Tensor(int32_t* data, int64_t count, int64_t step = 1) : count_(count), stride_(4 * step) {
    tensor_.data = data;
  }
  explicit Tensor(Values& values) : Tensor(values.data(), std::ssize(values)) {}
  Tensor(const Tensor&) = delete;

  operator const commlib_tensor*() const { return &tensor_; }
  commlib_tensor* operator->() { return &tensor_; }

 private:
  int64_t count_;
  int64_t stride_;
  commlib_tensor tensor_ = {nullptr, COMMLIB_INT32, 1, &count_, &stride_, 0, 0, 0};
};

// Options that make a call non-blocking.
class Request {
 public:
  Request() { options_.request = &request_; }
  Request(const Request&) = delete;
  ~Request() {
    if (request_) commlib_request_free(request_);
  }

  operator const commlib_options*() const { return &options_; }
  commlib_status wait(double seconds = -1) { return commlib_wait(request_, seconds); }
  commlib_request* get() const { return request_; }
  bool done() const { return commlib_done(request_); }

 private:
  commlib_request* request_ = nullptr;
  commlib_options options_ = {.struct_size = sizeof(commlib_options)};
};

// A collective check that the ranks are in step.
void check_works(commlib_comm* comm);
bool last_error_says(const char* text);
bool last_error_blames(int rank);
