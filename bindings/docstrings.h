// The docstrings of the compiled methods of Communicator and Request.
#pragma once

#include <string>

namespace commlib::python::docs {

// Describes a call once, for its blocking and its non-blocking method.
struct Call {
  std::string summary, arguments, result;
  const char* mismatch = "The ranks made different calls. The communicator still works.";

  std::string blocking() const {
    return summary + section("Args", arguments) + section("Returns", result) +
           section("Raises",
                   bad_argument() + (mismatch ? entry("MismatchError", mismatch) : "") +
                       entry("PeerLostError", "A rank failed, exited or closed the communicator.") +
                       entry("CommTimeoutError",
                             "The call made no progress for the `timeout` setting.") +
                       entry("CommError", "The communicator is closed or broken."));
  }

  std::string non_blocking(const std::string& name) const {
    return "Start `" + name + "` without waiting for it." +
           (arguments.empty() ? "" : " Leave its tensors alone until it is done.") +
           section("Args", arguments) +
           section("Returns",
                   "\n    A `Request`, whose `wait` returns or raises what `" + name + "` would.") +
           section("Raises", bad_argument() + entry("CommError", "The communicator is closed."));
  }

  static std::string entry(const std::string& name, const std::string& text) {
    return "\n    " + name + ": " + text;
  }

 private:
  std::string bad_argument() const {
    return arguments.empty() ? "" : entry("TypeError, ValueError", "An argument is invalid.");
  }

  static std::string section(const std::string& title, const std::string& body) {
    return body.empty() ? "" : "\n\n" + title + ":" + body;
  }
};

inline const std::string kOp = R"(
    op: "sum", "mean" (not for integers), "min", "max" or "prod"; for integers and bools also
        "band", "bor" or "bxor".)";
inline const std::string kSplits = R"(
    splits: The number of rows for each rank. By default, as `numpy.array_split` divides them.)";
inline const std::string kOut = R"(
    out: A writable tensor with the result's dtype and shape. It may overlap `x`.)";
inline const std::string kOutSplits = R"(
    out_splits: The number of rows to expect from each rank. Any other is a mismatch.)";
inline const std::string kSameX = R"(
    x: This rank's tensor, with the same dtype and shape on all ranks.)";
inline const std::string kUnevenX = R"(
    x: This rank's tensor. Only the length of axis 0 may differ between ranks.)";
inline const std::string kReceivingRoot = R"(
    root: The rank that gets the result.)";

inline const Call kAllreduce = {
    "Reduce `x` elementwise over all ranks, and give every rank the result.", kSameX + kOp + kOut,
    R"(
    The reduction, in `out` or else in a new tensor. All ranks get the same bits.)"};

inline const Call kReduce = {"Reduce `x` elementwise over all ranks, and give the root the result.",
                             kSameX + kOp + kReceivingRoot + kOut, R"(
    On the root, the reduction, in `out` or else in a new tensor. None on the other ranks.)"};

inline const Call kReduceScatter = {
    "Reduce `x` elementwise over all ranks, and divide the result's rows among them.",
    kSameX + kOp + kSplits + kOut, R"(
    This rank's rows, in `out` or else in a new tensor.)"};

inline const Call kScan = {"Reduce `x` elementwise over the ranks up to this one.",
                           kSameX + R"(
    op: As in `allreduce`, but not "mean".
    exclusive: Whether to leave this rank out. Rank 0 then gets the identity of `op`.)" +
                               kOut,
                           R"(
    The reduction, in `out` or else in a new tensor.)"};

inline const Call kBroadcast = {"Copy the root's `x` to every rank.", kSameX + R"(
    root: The rank that sends.)",
                                R"(
    `x`, overwritten with the root's values; a new tensor if `x` is immutable.)"};

inline const Call kAllgather = {"Concatenate every rank's `x` along axis 0, on every rank.",
                                kUnevenX + kOut + kOutSplits, R"(
    The rows of all ranks in rank order, in `out` or else in a new tensor.)"};

inline const Call kGather = {"Concatenate every rank's `x` along axis 0, on the root.",
                             kUnevenX + kReceivingRoot + kOut + kOutSplits, R"(
    On the root, the rows of all ranks in rank order, in `out` or else in a new tensor.
    None on the other ranks.)"};

inline const Call kScatter = {"Divide the rows of the root's `x` among the ranks.", R"(
    x: On the root, the tensor to divide. The other ranks may pass None.
    root: The rank that sends.)" + kSplits + R"(
        The other ranks may pass None.)" + kOut,
                              R"(
    This rank's rows, in `out` or else in a new tensor.)"};

inline const Call kAlltoall = {"Send some rows of `x` to each rank, and receive some from each.",
                               kUnevenX + kSplits + kOut + kOutSplits,
                               R"(
    The received rows in rank order, in `out` or else in a new tensor.)"};

inline const Call kBarrier = {"Wait until all ranks have called `barrier`.", "", ""};

inline const std::string kDestination = R"(
    dst: The rank that receives.
    tag: A number that is not negative. A receive takes one sender's messages in order.)";
inline const std::string kSource = R"(
    src: The rank that sends, or `commlib.ANY`.
    tag: The tag that the sender gave, or `commlib.ANY`.)";
inline const std::string kStatusArgument = R"(
    status: A `Status`, which gets the source and the tag that the receive has matched.)";
inline constexpr const char* kStatus =
    R"(The source and the tag of the message that a blocking receive has taken.

Pass it as `status`, again and again. Both are None until a receive has been matched.)";
inline const std::string kTarget = R"(
    out: A writable tensor with the sender's dtype and number of elements, or None.)";
inline const std::string kReceived = R"(
    `out`; for None, a new NumPy array of the sender's dtype and shape.)";
inline constexpr const char* kUnfit = "The message does not fit `out`, and was dropped.";

inline const Call kSend = {R"(Send `x` to one rank, and wait until `x` may be changed again.

A message of more than 8 KiB may wait for its `recv`.)",
                           R"(
    x: The tensor to send.)" + kDestination,
                           "", nullptr};

inline const Call kRecv = {"Receive a tensor from one rank.", kTarget + kSource, kReceived, kUnfit};

inline const Call kSendObject = {R"(Send a picklable object to one rank.

A pickle of more than 8 KiB may wait for its `recv_object`.)",
                                 R"(
    obj: The object to send.)" + kDestination,
                                 "", nullptr};

inline const Call kRecvObject = {"Receive an object from one rank, by default from any.", kSource,
                                 R"(
    A copy of the sender's object.)",
                                 "The message is a tensor, and was dropped."};

inline const Call kSendrecv = {"Send `x` to one rank while receiving a tensor from another.", R"(
    x: The tensor to send. It may overlap `out`.
    dst: The rank that receives it, or None to send nothing.)" + kTarget + R"(
    src: The rank that sends, `commlib.ANY`, or None to receive nothing.
    tag: The tag of both messages.)",
                               kReceived + R"( If `src` is None, `out` as it is.)", kUnfit};

inline const Call kProbe = {R"(Wait for a message, and describe it without receiving it.

By default it takes any source and any tag.)",
                            kSource + R"(
    timeout: The most seconds to wait. With 0 it only looks, and with None it waits as `recv` does.)",
                            R"(
    A `MessageInfo` of what such a receive would take next, or None if `timeout` ran out.)",
                            nullptr};

inline constexpr const char* kRequest =
    R"(A non-blocking call, such as one from `Communicator.iallreduce`.

A background thread advances it while the caller computes. It runs to its end even if the
request is dropped, unless it is a receive with no `out`, which is then cancelled. In asyncio,
`await request` gives what `wait` would.)";

inline constexpr const char* kWait = R"(Wait for the call. Waiting again gives the same outcome.

Args:
    timeout: The most seconds to wait. With None, only the `timeout` setting applies.

Returns:
    What the blocking call would return.

Raises:
    StillPendingError: `timeout` ran out. The call goes on, and can be waited for again.
    CancelledError: `cancel` withdrew the receive.
    CommError: The call failed, as the blocking call would have.
    TypeError, ValueError: `timeout` is not a number, or is negative.)";

inline constexpr const char* kSrc =
    "The rank whose message a receive has taken, once the request is done. Otherwise None.";

inline constexpr const char* kTag =
    "The tag of the message that a receive has taken, once the request is done. Otherwise None.";

inline constexpr const char* kCancel =
    R"(Withdraw a receive, unless it has been matched with a message.

Either way the request is done afterwards, and no message is lost.

Returns:
    Whether it was withdrawn. If not, `wait` gives its message, or raises its failure.

Raises:
    ValueError: The request is not a receive.)";

inline constexpr const char* kDone =
    "Return whether the call has ended, so that `wait` would return or raise at once.";

}  // namespace commlib::python::docs
