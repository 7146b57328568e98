#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <functional>
#include <mutex>
#include <thread>

namespace commlib::net {

using Clock = std::chrono::steady_clock;

// A thread that receives no signals.
std::thread start_thread(const char* name, std::function<void()> body);

// Runs one task again and again on a thread, which ends while it is not needed.
class Worker {
 public:
  explicit Worker(std::function<void()> task) : task_(std::move(task)) {}
  ~Worker() { stop(); }

  // Has the task run once. False if the process has as many of these threads as it should.
  bool try_run();
  bool is_busy() const { return is_busy_; }
  // Waits for the task to return.
  void stop();

 private:
  void serve();

  const std::function<void()> task_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> is_busy_ = false;
  bool has_thread_ = false, is_stopping_ = false;
  std::thread thread_;
};

// While it exists, a thread that all of them share calls `tick` twice a second.
class Ticker {
 public:
  explicit Ticker(std::function<void()> tick);
  Ticker(const Ticker&) = delete;
  ~Ticker();

 private:
  static void serve();

  const std::function<void()> tick_;
};

}  // namespace commlib::net
