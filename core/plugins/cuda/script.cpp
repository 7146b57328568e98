// Each collective in terms of NCCL's calls. Every choice here depends only on what the ranks have
// agreed on, because NCCL hangs or corrupts data if their calls differ.
#include "script.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "kernels.h"
#include "transfers.h"

namespace commlib::cuda {
namespace {

using Parts = std::vector<commlib_part>;

// A dtype as NCCL reduces it.
struct Native {
  ncclDataType_t type;
  size_t item;
};

// Nothing where NCCL lacks the reduction, or gets it wrong.
std::optional<Native> native_reduction(int dtype, int op) {
  const bool orders = op == COMMLIB_MIN || op == COMMLIB_MAX;
  if (orders && dtype >= COMMLIB_FLOAT16) return {};  // NCCL would drop a NaN
  if (op == COMMLIB_PROD && dtype >= COMMLIB_COMPLEX64) return {};
  // clang-format off
  switch (dtype) {
    case COMMLIB_INT8:       return Native{ncclInt8, 1};
    case COMMLIB_UINT8:      return Native{ncclUint8, 1};
    case COMMLIB_INT32:      return Native{ncclInt32, 4};
    case COMMLIB_UINT32:     return Native{ncclUint32, 4};
    case COMMLIB_INT64:      return Native{ncclInt64, 8};
    case COMMLIB_UINT64:     return Native{ncclUint64, 8};
    case COMMLIB_FLOAT16:    return Native{ncclFloat16, 2};
    case COMMLIB_BFLOAT16:   return Native{ncclBfloat16, 2};
    case COMMLIB_FLOAT32:
    case COMMLIB_COMPLEX64:  return Native{ncclFloat32, 4};
    case COMMLIB_FLOAT64:
    case COMMLIB_COMPLEX128: return Native{ncclFloat64, 8};
    default:                 return {};
  }
  // clang-format on
}

bool are_even(const Parts& parts) {
  return std::ranges::all_of(parts, [&](auto part) { return part.size == parts[0].size; });
}

bool is_message(const commlib_job& job) { return job.kind >= COMMLIB_JOB_SEND; }

// Constructing it queues what must come before NCCL's calls.
class Script {
 public:
  Script(Team& team, Work& work)
      : team_(team),
        work_(work),
        job_(work.job),
        stream_(team.stream.get()),
        send_(work.send),
        receive_(work.receive),
        in_(static_cast<std::byte*>(job_.in.data)),
        out_(static_cast<std::byte*>(job_.out.data)) {
    check(cudaStreamWaitEvent(stream_, work_.ready.get(), 0), "order the stream");
    if (job_.in.axis_count || job_.overlaps) {
      copy_part(job_.in, {0, job_.in.bytes}, in_ = work_.borrow(job_.in.bytes), false, stream_);
    }
    if (job_.out.axis_count) out_ = work_.borrow(job_.out.bytes);
  }

  void run_collective() {
    if (job_.kind == COMMLIB_JOB_BROADCAST) {
      broadcast();
    } else if (job_.kind == COMMLIB_JOB_ALLGATHER) {
      allgather();
    } else if (job_.kind == COMMLIB_JOB_EXCHANGE) {
      exchange(in_, send_, out_, receive_);
    } else if (const auto native = native_reduction(job_.in.dtype, job_.op)) {
      reduce_natively(*native);
    } else {
      reduce_at_owners();
    }
  }

  // Inside a group.
  void add_message(ncclComm_t comm) const {
    if (job_.kind == COMMLIB_JOB_SEND) {
      check(ncclSend(in_, job_.in.bytes, ncclUint8, job_.root, comm, stream_), "send");
    } else {
      check(ncclRecv(out_, job_.out.bytes, ncclUint8, job_.root, comm, stream_), "receive");
    }
  }

  void finish() const {
    // An abort ends NCCL's kernel, and the caller's stream goes on at once. So what marks the
    // result must be queued already. With all its bits set, any float is a NaN.
    const uint8_t mark = job_.out.dtype == COMMLIB_BOOL ? 1 : 0xff;
    fill_if(team_.aborted, mark, out_, job_.out.bytes, stream_);
    if (job_.out.axis_count) copy_part(job_.out, {0, job_.out.bytes}, out_, true, stream_);
  }

 private:
  void broadcast() {
    // A root that broadcasts in place has no `out`.
    std::byte* out = job_.out.bytes ? out_ : in_;
    team_.group([&](ncclComm_t comm) {
      check(ncclBroadcast(in_, out, receive_[job_.root].size, ncclUint8, job_.root, comm, stream_),
            "broadcast");
    });
  }

  void allgather() {
    team_.group([&](ncclComm_t comm) {
      if (are_even(receive_)) {
        return check(ncclAllGather(in_, out_, receive_[0].size, ncclUint8, comm, stream_),
                     "gather");
      }
      for (int root = 0; root < team_.size; ++root) {
        if (const auto [offset, size] = receive_[root]; size) {
          check(ncclBroadcast(in_, out_ + offset, size, ncclUint8, root, comm, stream_), "gather");
        }
      }
    });
  }

  void exchange(const std::byte* from, const Parts& sent, std::byte* to, const Parts& received) {
    const int rank = team_.rank;
    if (received[rank].size) {
      copy_bytes(to + received[rank].offset, from + sent[rank].offset, sent[rank].size, stream_);
    }
    team_.group([&](ncclComm_t comm) {
      for (int peer = 0; peer < team_.size; ++peer) {
        if (peer == rank) continue;
        if (const auto [offset, size] = sent[peer]; size) {
          check(ncclSend(from + offset, size, ncclUint8, peer, comm, stream_), "send");
        }
        if (const auto [offset, size] = received[peer]; size) {
          check(ncclRecv(to + offset, size, ncclUint8, peer, comm, stream_), "receive");
        }
      }
    });
  }

  // A sum of float16 divided by 2^`halvings`, which is exact above the smallest values.
  ncclRedOp_t float16_mean(int halvings, ncclComm_t comm) {
    if (!team_.float16_mean) {
      auto bits =
          static_cast<uint16_t>(halvings < 15 ? (15 - halvings) << 10 : 1 << (24 - halvings));
      ncclRedOp_t op;
      check(ncclRedOpCreatePreMulSum(&op, &bits, ncclFloat16, ncclScalarHostImmediate, comm),
            "make a reduction");
      team_.float16_mean = op;
    }
    return *team_.float16_mean;
  }

  // A mean is a sum that is divided afterwards: ncclAvg rounds 1/n to the tensor's type, and
  // NVLink's switches do not take it. Only float16 is scaled first too, or its sum could overflow.
  void reduce_natively(Native native) {
    constexpr ncclRedOp_t kOps[] = {ncclSum, ncclSum, ncclMin, ncclMax, ncclProd};
    const bool is_mean = job_.op == COMMLIB_MEAN;
    const int halvings =
        is_mean && native.type == ncclFloat16 ? std::bit_width(unsigned(team_.size - 1)) : 0;
    team_.group([&](ncclComm_t comm) {
      const ncclRedOp_t op = halvings ? float16_mean(halvings, comm) : kOps[job_.op];
      const auto [type, item] = native;
      const size_t count = job_.in.bytes / item;
      if (job_.kind == COMMLIB_JOB_ALLREDUCE) {
        check(ncclAllReduce(in_, out_, count, type, op, comm, stream_), "reduce");
      } else if (job_.kind == COMMLIB_JOB_REDUCE) {
        check(ncclReduce(in_, out_, count, type, op, job_.root, comm, stream_), "reduce");
      } else if (are_even(send_)) {
        check(ncclReduceScatter(in_, out_, count / team_.size, type, op, comm, stream_), "reduce");
      } else {
        for (int root = 0; root < team_.size && send_[root].size; ++root) {
          const auto [offset, size] = send_[root];
          check(ncclReduce(in_ + offset, out_, size / item, type, op, root, comm, stream_),
                "reduce");
        }
      }
    });
    if (const double divisor = double(team_.size) / (1 << halvings); is_mean && divisor != 1) {
      fold(job_.in.dtype, {out_, 1, 0, job_.out.bytes, out_, COMMLIB_SUM, divisor}, stream_);
    }
  }

  // Each rank gets its part of every input, reduces those with our kernel, and passes the result
  // on. That moves as many bytes as a ring, and gives the bits that shared memory gives.
  void reduce_at_owners() {
    const commlib_part mine = send_[team_.rank];
    const size_t stride = (mine.size + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
    std::byte* arrived = work_.borrow(stride * team_.size);
    Parts slots;
    for (int r = 0; r < team_.size; ++r) slots.push_back({r * stride, mine.size});
    exchange(in_, send_, arrived, slots);

    const bool scattered = job_.kind == COMMLIB_JOB_REDUCE_SCATTER;
    std::byte* result = !job_.out.bytes ? arrived : scattered ? out_ : out_ + mine.offset;
    fold(job_.in.dtype, {arrived, team_.size, stride, mine.size, result, job_.op, 1}, stream_);
    if (scattered) return;

    Parts copies(team_.size);
    for (int r = 0; r < team_.size; ++r) {
      if (job_.kind == COMMLIB_JOB_ALLREDUCE || r == job_.root) copies[r].size = mine.size;
    }
    exchange(result, copies, out_, job_.out.bytes ? send_ : Parts(team_.size));
  }

  Team& team_;
  Work& work_;
  const commlib_job& job_;
  const cudaStream_t stream_;
  const Parts &send_, &receive_;
  std::byte *in_, *out_;  // in C order
};

}  // namespace

uint64_t launch_key(const commlib_job& job, int ranks) {
  uint64_t key = 0;
  const auto add = [&](uint64_t value) {
    key = std::rotl((key ^ value) * 0x9e3779b97f4a7c15, 29) + 1;
  };
  for (const int value : {job.kind, job.root}) add(value);
  if (is_message(job)) return key;
  for (const int value : {job.op, job.in.dtype}) add(value);
  // Sizes choose the algorithm of a collective, but not that of sends and receives.
  const commlib_part* parts = job.kind <= COMMLIB_JOB_REDUCE_SCATTER ? job.send : job.receive;
  for (int r = 0; r < ranks; ++r) {
    add(job.kind == COMMLIB_JOB_EXCHANGE ? 2 * !job.send[r].size + !job.receive[r].size
                                         : parts[r].size);
  }
  return key;
}

void launch_jobs(Team& team, std::span<const std::shared_ptr<Work>> works) {
  std::vector<Script> scripts;
  for (const auto& work : works) scripts.emplace_back(team, *work);
  if (is_message(works.front()->job)) {
    team.group([&](ncclComm_t comm) {
      for (const Script& script : scripts) script.add_message(comm);
    });
  } else {
    scripts.front().run_collective();
  }
  for (const Script& script : scripts) script.finish();
}

}  // namespace commlib::cuda
