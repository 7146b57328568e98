/* The C API of libcommlib. docs/c-api.md has a tour; docs/errors.md says what each failure does. */
#ifndef COMMLIB_COMMLIB_H
#define COMMLIB_COMMLIB_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COMMLIB_API __attribute__((visibility("default")))
#define COMMLIB_MAX_DIMS 64

/* ---- Errors ---- */

typedef enum commlib_status {
  COMMLIB_OK = 0,
  /* These leave the communicator usable. */
  COMMLIB_BAD_VALUE = 1, /* an argument of this rank has a wrong value */
  COMMLIB_BAD_TYPE = 2,  /* ... or a dtype or device that the call cannot take */
  COMMLIB_MISMATCH = 3,  /* the ranks disagree on the call */
  COMMLIB_PENDING = 4,   /* commlib_wait ran out of time; the request goes on */
  /* These break it on every rank. */
  COMMLIB_PEER_LOST = 5,
  COMMLIB_TIMEOUT = 6,
  COMMLIB_INTERRUPTED = 7, /* commlib_config.interrupted said so */
  COMMLIB_NO_MEMORY = 8,
  COMMLIB_FAILED = 9,
  /* This one leaves it usable. */
  COMMLIB_CANCELLED = 10 /* commlib_cancel withdrew the receive, which took no message */
} commlib_status;

typedef struct commlib_error {
  commlib_status status;
  int32_t rank_count;
  const int32_t* ranks; /* the lost or missing ranks */
  const char* message;
  int32_t excluded; /* with COMMLIB_PEER_LOST: the others go on without this rank */
  int32_t exited;   /* with COMMLIB_PEER_LOST: all of `ranks` exited or closed, and none failed */
  /* What happened on other ranks, such as "rank 3 died or was cut off", without the call that it
   * ended. Empty for a failure of this rank's own. */
  const char* reason;
} commlib_error;

/* The calling thread's last failure. Valid until its next one. */
COMMLIB_API const commlib_error* commlib_last_error(void);

/* ---- Tensors ---- */

typedef enum commlib_dtype {
  COMMLIB_BOOL = 0,
  COMMLIB_INT8 = 1,
  COMMLIB_INT16 = 2,
  COMMLIB_INT32 = 3,
  COMMLIB_INT64 = 4,
  COMMLIB_UINT8 = 5,
  COMMLIB_UINT16 = 6,
  COMMLIB_UINT32 = 7,
  COMMLIB_UINT64 = 8,
  COMMLIB_FLOAT16 = 9,
  COMMLIB_BFLOAT16 = 10,
  COMMLIB_FLOAT32 = 11,
  COMMLIB_FLOAT64 = 12,
  COMMLIB_COMPLEX64 = 13,
  COMMLIB_COMPLEX128 = 14
} commlib_dtype;

typedef enum commlib_op {
  COMMLIB_SUM = 0,
  COMMLIB_MEAN = 1, /* floating-point and complex types */
  COMMLIB_MIN = 2,  /* all but complex types */
  COMMLIB_MAX = 3,
  COMMLIB_PROD = 4,
  COMMLIB_BAND = 5, /* bitwise and, or and xor: integers and bool */
  COMMLIB_BOR = 6,
  COMMLIB_BXOR = 7
} commlib_op;

/* Devices are numbered as in DLPack. Zero also means the CPU, so that it can be left out. */
#define COMMLIB_DEVICE_CPU 1
#define COMMLIB_DEVICE_CUDA 2

/* In place of a stream: the tensors are taken to be in the order of the default stream, and the
 * call or wait returns only when the device has finished. */
#define COMMLIB_NO_STREAM ((void*)-1)

/* The elements are stored in the other byte order. */
#define COMMLIB_TENSOR_SWAPPED 1u
/* The tensor is on the CPU, in parts of `strides[0]` bytes that together hold its elements in C
 * order. `data` points to their addresses, which must last as long as the parts. */
#define COMMLIB_TENSOR_PARTS 2u

/* A call copies the descriptor, shape and strides. The data must outlive the call or request. */
typedef struct commlib_tensor {
  void* data; /* on the CPU any alignment, on a device that of its dtype */
  int32_t dtype;
  int32_t ndim;
  const int64_t* shape;
  const int64_t* strides; /* in bytes; NULL for C order */
  int32_t device_type;
  int32_t device_id;
  uint64_t flags;
} commlib_tensor;

/* "float32" and the like; NULL for an unknown value. */
COMMLIB_API const char* commlib_dtype_name(int32_t dtype);
/* Bytes an element; zero for an unknown value. */
COMMLIB_API size_t commlib_dtype_size(int32_t dtype);

#define COMMLIB_MAX_DTYPE_NAME 65535
/* Gives this process's number for a dtype whose elements, such as structs, are `size` bytes that
 * calls on the CPU can move but not reduce. Ranks agree on it if they give one name and one size.
 * Any thread may call it, and the same arguments give the same number again. */
COMMLIB_API commlib_status commlib_opaque_dtype(const char* name, size_t size, int32_t* dtype);

/* ---- Communicators ---- */

typedef struct commlib_comm commlib_comm;
typedef struct commlib_request commlib_request;
typedef struct commlib_options commlib_options;

typedef enum commlib_log_level {
  COMMLIB_LOG_ERROR = -1,
  COMMLIB_LOG_WARNING = 0,
  COMMLIB_LOG_INFO = 1,
  COMMLIB_LOG_DEBUG = 2
} commlib_log_level;

/* Zero or NULL picks a field's default. Later versions only append fields. */
typedef struct commlib_config {
  size_t struct_size; /* sizeof(commlib_config) */
  int32_t rank;
  int32_t size;
  /* Puts every rank's `bytes` bytes into `all` in rank order, and returns zero. It is used only
   * during commlib_create. Unless `secret` is set, it must be private to the job. */
  int (*allgather)(void* context, const void* mine, void* all, size_t bytes);
  /* Asked about every 50 ms on a thread that waits, with no lock held. Non-zero ends the wait. */
  int (*interrupted)(void* context);
  void* context;
  const void* secret; /* the same on all ranks */
  size_t secret_size;
  const char* transport; /* "auto", "shm", "tcp" or a plugin's name */
  const char* kernel;    /* "auto", or one of commlib_kernels() */
  const char* address;   /* the numeric IP at which other hosts reach this rank */
  const char* host_id;   /* ranks with different values never share memory */
  double timeout;        /* seconds without progress; 1800 by default; may be infinite */
  double stall_warning;  /* seconds before a warning names the missing ranks; 60 by default */
  int32_t log_level;
  uint32_t reserved;        /* zero */
  double heartbeat_timeout; /* seconds of silence that make a rank lost; 60; may be infinite */
  uint16_t first_port;      /* the range of TCP ports to listen on; any by default */
  uint16_t last_port;
  int32_t streams; /* TCP connections for a large message to one peer, 1 to 16; 1 by default */
  /* "name=bytes,name=bytes" from the file of `commlib bench tune`; the same text on all ranks */
  const char* thresholds;
  /* Takes each message up to `log_level`, the plugins' too, in place of stderr. It runs on any
   * thread, perhaps under the core's locks, so it must return promptly and must not call
   * commlib. */
  void (*log)(void* log_context, int32_t level, int32_t rank, const char* message);
  void* log_context;
  const char* zero_copy; /* "auto", or "off": this rank shares no tensor, and maps no peer's */
  /* "auto", or "off": tensors cross the network in clear. The same on all ranks. */
  const char* encryption;
  /* Not zero: `timeout` does not limit how long a receive or a probe waits for its message to
   * begin, as it never does while `timeout` is zero. The wait still ends if a rank fails. */
  int64_t idle_receives;
} commlib_config;

/* Collective. */
COMMLIB_API commlib_status commlib_create(const commlib_config* config, commlib_comm** comm);
/* Collective. Ranks of one color form a group, ordered by key and then rank. A rank that passes
 * COMMLIB_NO_COLOR gets NULL. The new communicator may outlive its parent. It always blocks. */
#define COMMLIB_NO_COLOR INT64_MIN
COMMLIB_API commlib_status commlib_split(commlib_comm* comm, int64_t color, int64_t key,
                                         commlib_comm** group, const commlib_options* options);

#define COMMLIB_MAX_NAME 200

/* Zero or NULL picks a field's default. Later versions only append fields. */
typedef struct commlib_subgroup_config {
  size_t struct_size;   /* sizeof(commlib_subgroup_config) */
  const int32_t* ranks; /* in the parent, in their new order; the caller's is among them */
  int32_t size;
  uint32_t reserved; /* zero */
  /* For errors, warnings and `commlib status`: UTF-8, which is cut to COMMLIB_MAX_NAME bytes. */
  const char* name;
  /* The number that errors and warnings give each rank; by default the one that the parent's give
   * it. Arguments such as `root` always count within the group. */
  const int32_t* global_ranks;
  double timeout; /* as in commlib_config; the parent's by default */
  double stall_warning;
} commlib_subgroup_config;

/* Collective over the new group alone, and it blocks. The other ranks of `comm` take no part, and
 * `comm` may be broken. Groups with the same ranks are matched in the order in which they are made.
 * The new communicator may outlive its parent. */
COMMLIB_API commlib_status commlib_subgroup(commlib_comm* comm,
                                            const commlib_subgroup_config* config,
                                            commlib_comm** group);
/* For all living ranks of `comm`, broken or not. Closes it, and gives them a communicator of those
 * that are left, in their old order. `comm` must still be destroyed. A rank that was dropped gets
 * COMMLIB_PEER_LOST with `excluded` set. Another rank failure may leave `survivors` broken from the
 * start: shrink it again. It always blocks, and commlib_close on `comm` ends the wait. */
COMMLIB_API commlib_status commlib_shrink(commlib_comm* comm, commlib_comm** survivors,
                                          const commlib_options* options);
/* Tells all ranks that the process which was rank `member` in commlib_create has ended, so that
 * commlib_shrink drops it with no heartbeat timeout and no majority. Call it only if that is
 * certain, as when a launcher has seen the exit. Any thread may call it. It also works after `comm`
 * is closed or shrunk, while any communicator of that commlib_create is open. It does nothing for
 * this process's own rank. */
COMMLIB_API commlib_status commlib_confirm_death(commlib_comm* comm, int32_t member);

/* Collective, and it blocks. Later collectives use this many streams (see commlib_config). A
 * communicator that is split from this one starts with the config's number. */
COMMLIB_API commlib_status commlib_set_streams(commlib_comm* comm, int32_t streams);
/* Changes commlib_config.timeout for this rank's later calls, idle receives included. It is not
 * collective, and any thread may call it. commlib_shrink keeps it, but a split or a sub-group
 * starts from the config's. */
COMMLIB_API commlib_status commlib_set_timeout(commlib_comm* comm, double timeout);
/* Fails whatever is pending, tells the peers, and waits until they have what was sent.
 * Any thread may call it, any number of times. Calls that are queued on a device finish first.
 * If any had to be aborted, now or earlier, the first close says why, and closes all the same. */
COMMLIB_API commlib_status commlib_close(commlib_comm* comm);
/* Says that this rank will close because its program has failed. The others' receives from any
 * source then fail as if it had died, where they would otherwise wait for the remaining ranks. */
COMMLIB_API void commlib_note_failure(commlib_comm* comm);
/* Closes and frees. No other thread may be inside a call on `comm` or on its requests. */
COMMLIB_API void commlib_destroy(commlib_comm* comm);

COMMLIB_API int32_t commlib_rank(const commlib_comm* comm);
COMMLIB_API int32_t commlib_size(const commlib_comm* comm);
COMMLIB_API int32_t commlib_local_rank(const commlib_comm* comm);
COMMLIB_API int32_t commlib_local_size(const commlib_comm* comm);
/* For each rank, its rank in the communicator that commlib_create made. Valid as long as `comm`. */
COMMLIB_API const int32_t* commlib_members(const commlib_comm* comm);
/* The name under which `commlib status` knows that communicator and all made from it. */
COMMLIB_API const char* commlib_job_name(const commlib_comm* comm);
/* What carries the data: "shm", "tcp", "ucx", "shm+tcp" or "shm+ucx". */
COMMLIB_API const char* commlib_transport(const commlib_comm* comm);
/* The vector kernels in use. */
COMMLIB_API const char* commlib_kernel(const commlib_comm* comm);

/* ---- Calls ---- */

/* Zero or NULL picks a field's default, and so does a NULL pointer to the whole. */
struct commlib_options {
  size_t struct_size; /* sizeof(commlib_options) */
  /* Makes the call non-blocking. Unless the call itself fails, the request is stored here. */
  commlib_request** request;
  /* Where `out` is NULL, returns C-ordered memory for the result that `result` describes. It may
   * run on a thread of the core, and must not call commlib. Returning NULL is a failure.
   * Memory on a device is asked for on the caller's thread, inside the call or the wait, and is
   * used in the order of that one's stream. */
  void* (*allocate)(void* context, const commlib_tensor* result, size_t bytes, uint32_t label);
  void* allocate_context;
  /* A blocking call runs this, at most once and on the caller's thread, before it takes more than
   * some microseconds. A binding can keep its interpreter's lock until then. */
  void (*before_waiting)(void* context);
  void* waiting_context;
  /* A cudaStream_t of the tensors' device; ignored on the CPU. The call comes after what the stream
   * holds. It returns once its work is queued, and what the stream gets next comes after that. */
  void* stream;
  uint32_t label;    /* passed on to `allocate`; in a scatter every rank gets the root's */
  uint32_t reserved; /* zero */
  /* If set, the ranks only agree on a collective, whose data another library will move. Tensors are
   * checked and a result is allocated, but neither is read or written. In an allgather, gather or
   * alltoall this gets, for each rank, the number of rows that come from it. */
  int64_t* agree_only;
  /* Not zero, in a send from the CPU: the peer has made the receive, or will without needing any
   * later message of this rank. The data then leaves at once, with no round trip first, and holds
   * up what follows it until it is taken. */
  int64_t is_expected;
  /* If set, in an allgather, gather or alltoall: for each rank, the number of rows that must come
   * from it. Any other number is a COMMLIB_MISMATCH on every rank. */
  const int64_t* out_splits;
  /* Not zero, with `request`: the caller waits for it next, so no other thread takes it over. */
  int64_t waits_next;
  /* If set, in a receive: gets the rank that sent the message, by the time that the call ends. */
  int32_t* source;
  /* Seconds without progress after which this call fails, in place of the communicator's. */
  double timeout;
  /* Not zero, on every rank of the call: between hosts it takes only commlib's own TCP connections,
   * and never a transport plugin or NCCL. It is for bytes that the receiver will deserialize. A
   * private receive refuses, as a COMMLIB_MISMATCH, a message that came through a plugin. */
  int64_t is_private;
  /* If set, in a receive: gets the message's tag, by the time that the call ends. */
  int32_t* received_tag;
  /* If set, in a scatter or a reduce_scatter: the number of rows for each rank, in place of an even
   * split. All ranks give the same, but off the root of a scatter it may be left out. */
  const int64_t* splits;
};

/* `out` may be `in`, or overlap it in any way. Off the root, reduce and gather ignore `out`, and
 * scatter ignores `in`, and broadcast takes only a dtype and shape from it. */
COMMLIB_API commlib_status commlib_allreduce(commlib_comm* comm, const commlib_tensor* in,
                                             const commlib_tensor* out, int32_t op,
                                             const commlib_options* options);
COMMLIB_API commlib_status commlib_reduce(commlib_comm* comm, const commlib_tensor* in,
                                          const commlib_tensor* out, int32_t op, int32_t root,
                                          const commlib_options* options);
COMMLIB_API commlib_status commlib_reduce_scatter(commlib_comm* comm, const commlib_tensor* in,
                                                  const commlib_tensor* out, int32_t op,
                                                  const commlib_options* options);
/* The reduction over ranks 0 to this one. If `exclusive` is not zero it leaves this one out, and
 * rank 0 gets the identity of `op`, which cannot be COMMLIB_MEAN. */
COMMLIB_API commlib_status commlib_scan(commlib_comm* comm, const commlib_tensor* in,
                                        const commlib_tensor* out, int32_t op, int exclusive,
                                        const commlib_options* options);
COMMLIB_API commlib_status commlib_broadcast(commlib_comm* comm, const commlib_tensor* in,
                                             const commlib_tensor* out, int32_t root,
                                             const commlib_options* options);
COMMLIB_API commlib_status commlib_allgather(commlib_comm* comm, const commlib_tensor* in,
                                             const commlib_tensor* out,
                                             const commlib_options* options);
COMMLIB_API commlib_status commlib_gather(commlib_comm* comm, const commlib_tensor* in,
                                          const commlib_tensor* out, int32_t root,
                                          const commlib_options* options);
COMMLIB_API commlib_status commlib_scatter(commlib_comm* comm, const commlib_tensor* in,
                                           const commlib_tensor* out, int32_t root,
                                           const commlib_options* options);
/* `splits` has the rows for each rank; NULL splits evenly. `received`, unless NULL, gets the rows
 * from each rank. Both have commlib_size(comm) entries. */
COMMLIB_API commlib_status commlib_alltoall(commlib_comm* comm, const commlib_tensor* in,
                                            const commlib_tensor* out, const int64_t* splits,
                                            int64_t* received, const commlib_options* options);
COMMLIB_API commlib_status commlib_barrier(commlib_comm* comm, const commlib_options* options);

/* Takes the place of a collective whose arguments the caller found wrong, so that the ranks stay
 * in step: the others get COMMLIB_MISMATCH with `reason`, and this one COMMLIB_BAD_VALUE. With
 * `wait` zero it returns at once. */
COMMLIB_API commlib_status commlib_reject(commlib_comm* comm, const char* reason, int wait);

/* Joins this rank's next collective to its last: if the last ends in a mismatch or has a bad
 * argument, the next breaks the communicator. Use it between non-blocking collectives that make up
 * one call, of which a rank that disagrees may make fewer. */
COMMLIB_API commlib_status commlib_require_last(commlib_comm* comm);

/* Breaks the communicator on every rank, as a failure inside a call does. Calls on this rank fail
 * with `reason`. Any thread may call it. */
COMMLIB_API commlib_status commlib_break(commlib_comm* comm, const char* reason);

/* Asks the other ranks whether they have entered the last collective that this one made, and lists
 * those that have not said so yet: call it twice, some time apart. `ranks` has room for all of
 * them. Any thread may call it, also while another waits. */
COMMLIB_API commlib_status commlib_call_roll(commlib_comm* comm, int32_t* ranks, int32_t* count);

/* As the `src` or the `tag` of a receive or a probe. Senders whose messages wait take turns. */
#define COMMLIB_ANY INT32_MIN
/* A tag that no COMMLIB_ANY matches, for a library that shares its caller's communicator. Its
 * receives name their `src`, and always have the timeout. */
#define COMMLIB_LIBRARY_TAG (INT32_MIN + 1)

/* A receive takes, of one sender's messages that it matches, the one that was sent first. A message
 * goes to the earliest receive that matches it. Tags are not negative. Where `out` is NULL,
 * commlib_options.allocate is asked for memory of the sender's dtype and shape. */
COMMLIB_API commlib_status commlib_send(commlib_comm* comm, const commlib_tensor* in, int32_t dst,
                                        int32_t tag, const commlib_options* options);
COMMLIB_API commlib_status commlib_recv(commlib_comm* comm, const commlib_tensor* out, int32_t src,
                                        int32_t tag, const commlib_options* options);

/* A send and a receive of tensors on the CPU, which advance together, and may overlap. Either rank
 * may be COMMLIB_NO_RANK, which leaves that half out. It always blocks. */
#define COMMLIB_NO_RANK (INT32_MIN + 1)
COMMLIB_API commlib_status commlib_sendrecv(commlib_comm* comm, const commlib_tensor* in,
                                            int32_t dst, const commlib_tensor* out, int32_t src,
                                            int32_t tag, const commlib_options* options);

typedef struct commlib_message {
  int32_t src;
  int32_t tag;
  int32_t dtype;
  int32_t ndim;
  int64_t shape[COMMLIB_MAX_DIMS];
} commlib_message;

/* Describes the message that a receive with this `src` and `tag` would take next, and leaves it
 * for one. It gives COMMLIB_PENDING after `timeout` seconds, which are as in commlib_wait. It
 * always blocks. */
COMMLIB_API commlib_status commlib_probe(commlib_comm* comm, int32_t src, int32_t tag,
                                         double timeout, commlib_message* message,
                                         const commlib_options* options);

/* The sends and receives of CUDA tensors between these two are launched together, so that they
 * advance together. One waits up to 20 ms for the rest to be matched, and then goes ahead. */
COMMLIB_API commlib_status commlib_start_batch(commlib_comm* comm);
COMMLIB_API commlib_status commlib_end_batch(commlib_comm* comm);

/* Waits until the device has finished the calls that are queued on it. Fails if any call was ever
 * aborted there, also after commlib_close. It is not collective, and any thread may call it.
 * `timeout` is as in commlib_wait. */
COMMLIB_API commlib_status commlib_await_device(commlib_comm* comm, double timeout);

/* The request's outcome, or COMMLIB_PENDING after `timeout` seconds. Negative: no limit but the
 * communicator's own. It may be called again, and gives the same outcome. */
COMMLIB_API commlib_status commlib_wait(commlib_request* request, double timeout);
/* The same, but it is `stream` that comes after a call on a device, not the call's own stream. */
COMMLIB_API commlib_status commlib_wait_on(commlib_request* request, double timeout, void* stream);
/* Waits until one of the requests, which are of one communicator, has ended, and gives its index:
 * of several, the one that ended first. commlib_wait then has its outcome. NULL entries are
 * skipped. `timeout` is as in commlib_wait. */
COMMLIB_API commlib_status commlib_wait_any(commlib_request* const* requests, size_t count,
                                            double timeout, size_t* index);
/* Ends a receive: it is withdrawn unless it has been matched with a message, and otherwise waited
 * for. `cancelled` says which. commlib_wait then gives COMMLIB_CANCELLED, or the other outcome. If
 * `cancelled` is NULL it does not wait, and the request may end later. */
COMMLIB_API commlib_status commlib_cancel(commlib_request* request, int* cancelled);
/* Calls `on_end` once, when the request has ended, which may be now. It runs on any thread, under
 * the core's locks, so it must return promptly and must not call commlib. */
COMMLIB_API commlib_status commlib_watch(commlib_request* request, void (*on_end)(void* context),
                                         void* context);
/* After this, the request's `on_end` with that context is not running, and will not run. */
COMMLIB_API commlib_status commlib_unwatch(commlib_request* request, void* context);
/* Whether the call no longer uses its tensors. On a device that can be well after the wait. */
COMMLIB_API int commlib_done(const commlib_request* request);
/* A request that is not done goes on, and still needs its tensors. */
COMMLIB_API void commlib_request_free(commlib_request* request);

/* ---- Zero copy (docs/api.md) ---- */

/* Zeroed, page-aligned memory for a tensor like `like`, whose `data` is ignored. The ranks of this
 * host use it directly, in calls on any communicator. It is not collective, and the memory may
 * outlive `comm`. */
COMMLIB_API commlib_status commlib_empty(commlib_comm* comm, const commlib_tensor* like,
                                         void** data, const commlib_options* options);
COMMLIB_API void commlib_free(void* data);

/* Promises that commlib_unregister_memory will be called before this allocation is freed or moved.
 * A part of it that calls use again and again may then be promoted: shared pages with the same
 * values take the place of its whole pages. Any thread may call these two. */
COMMLIB_API commlib_status commlib_register_memory(void* data, size_t size);
/* Puts private pages back, with the values or else with zeros. No call may be using the memory. If
 * this fails, the memory stays registered. It does nothing for an address that is not. */
COMMLIB_API commlib_status commlib_unregister_memory(void* data, int keeps_values);
/* The bytes of this process that are promoted now, and those that it has ever read or written in
 * its peers' tensors through a mapping. Either pointer may be NULL. */
COMMLIB_API void commlib_mapped_bytes(uint64_t* promoted, uint64_t* used);

/* ---- Fused buffers ---- */

/* These queue kernels on `stream` that copy CUDA tensors to, or from, consecutive parts of the
 * C-ordered `buffer`, times `scale`. All have one dtype. Integers are scaled in double precision,
 * and truncated. */
COMMLIB_API commlib_status commlib_pack(const commlib_tensor* parts, size_t count,
                                        const commlib_tensor* buffer, double scale, void* stream);
COMMLIB_API commlib_status commlib_unpack(const commlib_tensor* parts, size_t count,
                                          const commlib_tensor* buffer, double scale, void* stream);

/* ---- The flight record (docs/diagnostics.md) ---- */

#define COMMLIB_RECORD_SIZE 1048576

/* The communicators that this process makes from now on note their last calls in `memory`: zeroed
 * pages, or a record already, which are never unmapped. Mapped from a file, or shared with a
 * parent, they outlast the process. Without this call the record is in the process's own memory. */
COMMLIB_API commlib_status commlib_keep_record(void* memory, size_t size);
/* Gives `record` as JSON, on the host that wrote it; for NULL, this process's own. The text is
 * valid until the calling thread's next call. */
COMMLIB_API commlib_status commlib_read_record(const void* record, size_t size, const char** json);

/* ---- The library ---- */

COMMLIB_API const char* commlib_version(void);
/* The kernels that this processor can run, best first, ending in NULL. */
COMMLIB_API const char* const* commlib_kernels(void);
/* The name and size of the threshold `index` between algorithms; NULL past the last. Both may
 * differ between releases. */
COMMLIB_API const char* commlib_threshold(int32_t index, size_t* bytes);
/* Fails with the reason if `text` will not do as commlib_config.thresholds. */
COMMLIB_API commlib_status commlib_check_thresholds(const char* text);
/* Opens the plugin `name`, "ucx" or "cuda", and fails with the reason if it cannot work here.
 * Either way `facts` gets a JSON object that describes it, or NULL if it did not even load. The
 * text is valid until the calling thread's next call, and its keys may differ between releases. */
COMMLIB_API commlib_status commlib_check_plugin(const char* name, const char** facts);
/* The network that NCCL would take between hosts, for a job that starts now with this
 * commlib_config.encryption. `name` is as in NCCL_NET: "commlib" for our plugin, and empty if NCCL
 * chooses. `description` says whether it is encrypted, and why it was chosen. Both are valid until
 * the calling thread's next call, and are NULL if there is no CUDA plugin. */
COMMLIB_API commlib_status commlib_nccl_network(const char* encryption, const char** name,
                                                const char** description);

#ifdef __cplusplus
}
#endif

#endif
