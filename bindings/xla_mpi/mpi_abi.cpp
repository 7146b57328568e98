#include "mpi_abi.h"

#include <cstdio>
#include <cstring>
#include <utility>

#include "job.h"

namespace commlib::xla_mpi {
namespace {

// Communicators, datatypes, reductions and requests all have the size of a pointer.
using Handle = uintptr_t;

constexpr int kSuccess = 0, kError = 1;
constexpr int kMaxErrorString = 1024;
// Every other communicator is the address of a Group.
constexpr Handle kWorld = 1, kRefused = 2;

// A datatype or a reduction is commlib's number plus kFirst. The constants that are left out keep
// values far from that.
constexpr Handle kFirst = 0xc0'0000, kLast = kFirst + 0xff;
struct Constant {
  const char* name;
  Handle value;
};
constexpr Constant kConstants[] = {
    {"COMM_WORLD", kWorld},
    {"BYTE", kFirst + COMMLIB_UINT8},
    {"INT8_T", kFirst + COMMLIB_INT8},
    {"INT16_T", kFirst + COMMLIB_INT16},
    {"INT32_T", kFirst + COMMLIB_INT32},
    {"INT64_T", kFirst + COMMLIB_INT64},
    {"UINT8_T", kFirst + COMMLIB_UINT8},
    {"UINT16_T", kFirst + COMMLIB_UINT16},
    {"UINT32_T", kFirst + COMMLIB_UINT32},
    {"UINT64_T", kFirst + COMMLIB_UINT64},
    {"FLOAT", kFirst + COMMLIB_FLOAT32},
    {"DOUBLE", kFirst + COMMLIB_FLOAT64},
    {"C_COMPLEX", kFirst + COMMLIB_COMPLEX64},
    {"C_FLOAT_COMPLEX", kFirst + COMMLIB_COMPLEX64},
    {"C_DOUBLE_COMPLEX", kFirst + COMMLIB_COMPLEX128},
    {"SUM", kFirst + COMMLIB_SUM},
    {"PROD", kFirst + COMMLIB_PROD},
    {"MIN", kFirst + COMMLIB_MIN},
    {"MAX", kFirst + COMMLIB_MAX},
};

std::atomic_flag is_in_call;
// XLA posts a permutation's messages, and then waits for each in turn, all on one thread.
thread_local std::vector<Message> posted;

int32_t decode(Handle constant) {
  if (constant < kFirst || constant > kLast) {
    throw Failure{COMMLIB_BAD_TYPE, "XLA used an MPI datatype or reduction that commlib lacks"};
  }
  return static_cast<int32_t>(constant - kFirst);
}

Group& group_of(Handle comm) {
  if (comm <= kRefused) throw Failure{COMMLIB_FAILED, "XLA used an unknown MPI communicator"};
  return *reinterpret_cast<Group*>(comm);
}

commlib_tensor flat(const void* data, Handle type, const int64_t& count) {
  return {.data = const_cast<void*>(data), .dtype = decode(type), .ndim = 1, .shape = &count};
}

int64_t bytes_of(int64_t count, Handle type) { return count * commlib_dtype_size(decode(type)); }

template <class Body>
int guarded(Body body) {
  try {
    body();
    return kSuccess;
  } catch (const Failure& failure) {
    Job::get().fail(failure);
  } catch (const std::exception& error) {
    Job::get().fail({COMMLIB_FAILED, error.what()});
  }
  return kError;
}

// Calls are matched by their order alone, so two at once could get each other's data.
template <class Body>
int in_order(Body body) {
  if (Job::get().has_failed()) return kError;
  if (is_in_call.test_and_set()) {
    Job::get().fail({COMMLIB_FAILED,
                     "two collectives ran at once, so the ranks may differ in their order. Run "
                     "programs that span processes from one thread"});
    return kError;
  }
  const int result = guarded(body);
  is_in_call.clear();
  return result;
}

// A group of one only copies, in any order and on any thread.
template <class Body>
int collective(Handle comm, const void* in, void* out, int64_t count, Handle type, Body body) {
  if (comm > kRefused && group_of(comm).size() == 1) {
    return !count ? kSuccess : guarded([&] { std::memmove(out, in, bytes_of(count, type)); });
  }
  return in_order([&] {
    Group& group = group_of(comm);
    check(body(Job::get().communicator(group), group.size()));
  });
}

int init_thread(int*, char***, int required, int* provided) {
  *provided = required;
  return kSuccess;
}

// Python shuts down earlier, when it can still wait for XLA's queue.
int do_nothing() { return kSuccess; }

// XLA would refuse to make a communicator on its worker threads, any of which may call commlib.
int is_thread_main(int* flag) {
  *flag = 1;
  return kSuccess;
}

int error_string(int, char* text, int* length) {
  const auto failure = Job::get().failure();
  std::snprintf(text, kMaxErrorString, "commlib: %s", failure ? failure->message.c_str() : "");
  *length = static_cast<int>(std::strlen(text));
  return kSuccess;
}

// XLA ignores the result, and meets the error in the communicator's first call.
int comm_split(Handle, int color, int key, Handle* comm) {
  *comm = kRefused;
  return guarded([&] { *comm = reinterpret_cast<Handle>(&Job::get().take_declared(color, key)); });
}

int comm_rank(Handle comm, int* rank) {
  *rank = comm == kRefused ? -1 : comm == kWorld ? Job::get().rank() : group_of(comm).position;
  return kSuccess;
}

int comm_size(Handle comm, int* size) {
  *size = comm == kRefused ? 1 : comm == kWorld ? Job::get().size() : group_of(comm).size();
  return kSuccess;
}

int allreduce(const void* in, void* out, int count, Handle type, Handle op, Handle comm) {
  // The call that `warm_up` in groups.py makes.
  if (comm > kRefused && count == 1 && type == kFirst + COMMLIB_UINT16 &&
      op == kFirst + COMMLIB_MAX && std::exchange(group_of(comm).awaits_warm_up, false)) {
    const uint16_t size = static_cast<uint16_t>(group_of(comm).size());
    std::memcpy(out, &size, sizeof size);
    return kSuccess;
  }
  return collective(comm, in, out, count, type, [&](commlib_comm* group, int) {
    const int64_t all = count;
    const commlib_tensor from = flat(in, type, all), to = flat(out, type, all);
    return commlib_allreduce(group, &from, &to, decode(op), nullptr);
  });
}

int allgather(const void* in, int count, Handle type, void* out, int, Handle, Handle comm) {
  return collective(comm, in, out, count, type, [&](commlib_comm* group, int size) {
    // As one row, since commlib lets the ranks differ in their numbers of rows.
    const int64_t mine[] = {1, count}, all[] = {size, count};
    commlib_tensor from = flat(in, type, mine[0]), to = flat(out, type, all[0]);
    from.ndim = to.ndim = 2;
    return commlib_allgather(group, &from, &to, nullptr);
  });
}

// XLA's counts are all equal.
int reduce_scatter(const void* in, void* out, const int* counts, Handle type, Handle op,
                   Handle comm) {
  return collective(comm, in, out, counts[0], type, [&](commlib_comm* group, int size) {
    const int64_t mine = counts[0], all = mine * size;
    const commlib_tensor from = flat(in, type, all), to = flat(out, type, mine);
    return commlib_reduce_scatter(group, &from, &to, decode(op), nullptr);
  });
}

// XLA makes an all-to-all of these, and starts with the next rank. At that step the ranks check
// that all of them are in an all-to-all of this size.
int sendrecv(void* in, int in_count, Handle in_type, int dst, int, void* out, int out_count,
             Handle out_type, int src, int, Handle comm, void*) {
  return in_order([&] {
    Group& group = group_of(comm);
    const int64_t bytes = bytes_of(in_count, in_type);
    if (dst == (group.position + 1) % group.size()) {
      const int64_t shape[] = {group.size(), bytes}, no_strides[] = {0, 0};
      const commlib_tensor described = {
          .data = in, .dtype = COMMLIB_UINT8, .ndim = 2, .shape = shape, .strides = no_strides};
      commlib_tensor result = described;
      result.strides = nullptr;
      std::vector<int64_t> rows(group.size());
      const commlib_options options = {.struct_size = sizeof options, .agree_only = rows.data()};
      check(commlib_alltoall(Job::get().communicator(group), &described, &result, nullptr, nullptr,
                             &options));
    }
    const Message messages[] = {{false, &group, src, out, bytes_of(out_count, out_type)},
                                {true, &group, dst, in, bytes}};
    Job::get().exchange(messages);
  });
}

// After an error XLA frees its buffers and waits for nothing more. So a message starts only in the
// first wait, which finishes all of them.
template <bool kIsSend>
int post(void* data, int count, Handle type, int peer, int, Handle comm, Handle* request) {
  *request = 0;
  const int result = guarded(
      [&] { posted.push_back({kIsSend, &group_of(comm), peer, data, bytes_of(count, type)}); });
  if (result != kSuccess) posted.clear();
  return result;
}

int wait_for_posted(Handle*, void*) {
  if (posted.empty()) return kSuccess;
  const int result = in_order([] { Job::get().exchange(posted); });
  posted.clear();
  return result;
}

int unsupported() {
  Job::get().fail({COMMLIB_FAILED,
                   "this jaxlib called an MPI function that commlib lacks. Install an older "
                   "jaxlib, or a newer commlib"});
  return kError;
}

uintptr_t address(auto* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace

std::vector<Symbol> symbols() {
  const Constant functions[] = {
      {"Init_thread", address(init_thread)},
      {"Finalize", address(do_nothing)},
      {"Is_thread_main", address(is_thread_main)},
      {"Error_string", address(error_string)},
      {"Comm_split", address(comm_split)},
      {"Comm_free", address(do_nothing)},
      {"Comm_rank", address(comm_rank)},
      {"Comm_size", address(comm_size)},
      {"Allreduce", address(allreduce)},
      {"Allgather", address(allgather)},
      {"Reduce_scatter", address(reduce_scatter)},
      {"Sendrecv", address(sendrecv)},
      {"Isend", address(post<true>)},
      {"Irecv", address(post<false>)},
      {"Wait", address(wait_for_posted)},
  };
  std::vector<Symbol> all = {{"MPI_SUCCESS", kSuccess, sizeof kSuccess}};
  for (const auto& [name, value] : kConstants) {
    all.emplace_back(std::string("MPI_") + name, value, sizeof value);
  }
  for (const auto& [name, value] : functions) {
    all.emplace_back(std::string("MPIABI_") + name, value, sizeof value);
  }
  return all;
}

uintptr_t unsupported_function() { return address(unsupported); }

}  // namespace commlib::xla_mpi
