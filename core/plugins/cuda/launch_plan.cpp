// Each collective in terms of NCCL's calls. Every choice here depends only on what the ranks have
// agreed on, because NCCL hangs or corrupts data if their calls differ.
#include "launch_plan.h"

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

bool is_message(const commlib_command& command) { return command.kind >= COMMLIB_COMMAND_SEND; }

// Constructing it queues what must come before NCCL's calls.
class LaunchPlan {
 public:
  LaunchPlan(NcclComm& nccl, Work& work)
      : nccl_(nccl),
        work_(work),
        command_(work.command),
        stream_(nccl.stream.get()),
        send_(work.send),
        receive_(work.receive),
        in_(static_cast<std::byte*>(command_.in.data)),
        out_(static_cast<std::byte*>(command_.out.data)) {
    check(cudaStreamWaitEvent(stream_, work_.ready.get(), 0), "order the stream");
    if (command_.in.axis_count || command_.overlaps) {
      copy_part(command_.in, {0, command_.in.bytes},
                in_ = work_.allocate_scratch(command_.in.bytes), false, stream_);
    }
    if (command_.out.axis_count) out_ = work_.allocate_scratch(command_.out.bytes);
  }

  void run_collective() {
    if (command_.kind == COMMLIB_COMMAND_BROADCAST) {
      broadcast();
    } else if (command_.kind == COMMLIB_COMMAND_ALLGATHER) {
      allgather();
    } else if (command_.kind == COMMLIB_COMMAND_EXCHANGE) {
      exchange(in_, send_, out_, receive_);
    } else if (const auto native = native_reduction(command_.in.dtype, command_.op)) {
      reduce_natively(*native);
    } else {
      reduce_at_owners();
    }
  }

  // Inside a group.
  void add_message(ncclComm_t comm) const {
    if (command_.kind == COMMLIB_COMMAND_SEND) {
      check(ncclSend(in_, command_.in.bytes, ncclUint8, command_.root, comm, stream_), "send");
    } else {
      check(ncclRecv(out_, command_.out.bytes, ncclUint8, command_.root, comm, stream_), "receive");
    }
  }

  void finish() const {
    // An abort ends NCCL's kernel, and the caller's stream goes on at once. So what marks the
    // result must be queued already. With all its bits set, any float is a NaN.
    const uint8_t mark = command_.out.dtype == COMMLIB_BOOL ? 1 : 0xff;
    fill_if(nccl_.aborted, mark, out_, command_.out.bytes, stream_);
    if (command_.out.axis_count)
      copy_part(command_.out, {0, command_.out.bytes}, out_, true, stream_);
  }

 private:
  void broadcast() {
    // A root that broadcasts in place has no `out`.
    std::byte* out = command_.out.bytes ? out_ : in_;
    nccl_.group([&](ncclComm_t comm) {
      check(ncclBroadcast(in_, out, receive_[command_.root].size, ncclUint8, command_.root, comm,
                          stream_),
            "broadcast");
    });
  }

  void allgather() {
    nccl_.group([&](ncclComm_t comm) {
      if (are_even(receive_)) {
        return check(ncclAllGather(in_, out_, receive_[0].size, ncclUint8, comm, stream_),
                     "gather");
      }
      for (int root = 0; root < nccl_.size; ++root) {
        if (const auto [offset, size] = receive_[root]; size) {
          check(ncclBroadcast(in_, out_ + offset, size, ncclUint8, root, comm, stream_), "gather");
        }
      }
    });
  }

  void exchange(const std::byte* from, const Parts& sent, std::byte* to, const Parts& received) {
    const int rank = nccl_.rank;
    if (received[rank].size) {
      copy_bytes(to + received[rank].offset, from + sent[rank].offset, sent[rank].size, stream_);
    }
    nccl_.group([&](ncclComm_t comm) {
      for (int peer = 0; peer < nccl_.size; ++peer) {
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

  // A sum of float16 divided by 2^`shift`, which is exact above the smallest values.
  ncclRedOp_t float16_mean(int shift, ncclComm_t comm) {
    if (!nccl_.float16_mean) {
      auto bits = static_cast<uint16_t>(shift < 15 ? (15 - shift) << 10 : 1 << (24 - shift));
      ncclRedOp_t op;
      check(ncclRedOpCreatePreMulSum(&op, &bits, ncclFloat16, ncclScalarHostImmediate, comm),
            "make a reduction");
      nccl_.float16_mean = op;
    }
    return *nccl_.float16_mean;
  }

  // A mean is a sum that is divided afterwards: ncclAvg rounds 1/n to the tensor's type, and
  // NVLink's switches do not take it. Only float16 is scaled first too, or its sum could overflow.
  void reduce_natively(Native native) {
    constexpr ncclRedOp_t kOps[] = {ncclSum, ncclSum, ncclMin, ncclMax, ncclProd};
    const bool is_mean = command_.op == COMMLIB_MEAN;
    const int shift =
        is_mean && native.type == ncclFloat16 ? std::bit_width(unsigned(nccl_.size - 1)) : 0;
    nccl_.group([&](ncclComm_t comm) {
      const ncclRedOp_t op = shift ? float16_mean(shift, comm) : kOps[command_.op];
      const auto [type, item] = native;
      const size_t count = command_.in.bytes / item;
      if (command_.kind == COMMLIB_COMMAND_ALLREDUCE) {
        check(ncclAllReduce(in_, out_, count, type, op, comm, stream_), "reduce");
      } else if (command_.kind == COMMLIB_COMMAND_REDUCE) {
        check(ncclReduce(in_, out_, count, type, op, command_.root, comm, stream_), "reduce");
      } else if (are_even(send_)) {
        check(ncclReduceScatter(in_, out_, count / nccl_.size, type, op, comm, stream_), "reduce");
      } else {
        for (int root = 0; root < nccl_.size; ++root) {
          const auto [offset, size] = send_[root];
          if (!size) continue;
          check(ncclReduce(in_ + offset, out_, size / item, type, op, root, comm, stream_),
                "reduce");
        }
      }
    });
    if (const double divisor = double(nccl_.size) / (1 << shift); is_mean && divisor != 1) {
      fold(command_.in.dtype, {out_, 1, 0, command_.out.bytes, out_, COMMLIB_SUM, divisor},
           stream_);
    }
  }

  // Each rank gets its part of every input, reduces those with our kernel, and passes the result
  // on. That moves as many bytes as a ring, and gives the bits that shared memory gives.
  void reduce_at_owners() {
    const commlib_part mine = send_[nccl_.rank];
    const size_t stride = (mine.size + kVectorBytes - 1) / kVectorBytes * kVectorBytes;
    std::byte* arrived = work_.allocate_scratch(stride * nccl_.size);
    Parts slots;
    for (int r = 0; r < nccl_.size; ++r) slots.push_back({r * stride, mine.size});
    exchange(in_, send_, arrived, slots);

    const bool scattered = command_.kind == COMMLIB_COMMAND_REDUCE_SCATTER;
    std::byte* result = !command_.out.bytes ? arrived : scattered ? out_ : out_ + mine.offset;
    fold(command_.in.dtype, {arrived, nccl_.size, stride, mine.size, result, command_.op, 1},
         stream_);
    if (scattered) return;

    Parts copies(nccl_.size);
    for (int r = 0; r < nccl_.size; ++r) {
      if (command_.kind == COMMLIB_COMMAND_ALLREDUCE || r == command_.root)
        copies[r].size = mine.size;
    }
    exchange(result, copies, out_, command_.out.bytes ? send_ : Parts(nccl_.size));
  }

  NcclComm& nccl_;
  Work& work_;
  const commlib_command& command_;
  const cudaStream_t stream_;
  const Parts &send_, &receive_;
  std::byte *in_, *out_;  // in C order
};

}  // namespace

uint64_t launch_key(const commlib_command& command, int ranks) {
  uint64_t key = 0;
  const auto add = [&](uint64_t value) {
    key = std::rotl((key ^ value) * 0x9e3779b97f4a7c15, 29) + 1;
  };
  for (const int value : {command.kind, command.root}) add(value);
  if (is_message(command)) return key;
  for (const int value : {command.op, command.in.dtype}) add(value);
  // Sizes choose the algorithm of a collective, but not that of sends and receives.
  const commlib_part* parts =
      command.kind <= COMMLIB_COMMAND_REDUCE_SCATTER ? command.send : command.receive;
  for (int r = 0; r < ranks; ++r) {
    add(command.kind == COMMLIB_COMMAND_EXCHANGE
            ? 2 * !command.send[r].size + !command.receive[r].size
            : parts[r].size);
  }
  return key;
}

void launch_commands(NcclComm& nccl, std::span<const std::shared_ptr<Work>> works) {
  std::vector<LaunchPlan> plans;
  for (const auto& work : works) plans.emplace_back(nccl, *work);
  if (is_message(works.front()->command)) {
    nccl.group([&](ncclComm_t comm) {
      for (const LaunchPlan& plan : plans) plan.add_message(comm);
    });
  } else {
    plans.front().run_collective();
  }
  for (const LaunchPlan& plan : plans) plan.finish();
}

}  // namespace commlib::cuda
