/* What a plugin offers for tensors on a device. Nothing here waits for a peer. */
#ifndef COMMLIB_PLUGIN_DEVICE_H
#define COMMLIB_PLUGIN_DEVICE_H

#include "commlib/plugin.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One call's place between the caller's stream and the plugin's. */
typedef struct commlib_work commlib_work;
/* A communicator of ranks that each have a device of their own. Its commands run in the order in
 * which they start. */
typedef struct commlib_device_comm commlib_device_comm;

typedef struct commlib_device_comm_id {
  uint8_t bytes[128];
} commlib_device_comm_id;

/* Equal in processes that cannot be in one communicator because they use one device. Never all
 * zeros. */
typedef struct commlib_device_identity {
  uint8_t bytes[16];
} commlib_device_identity;

typedef struct commlib_axis {
  int64_t extent;
  int64_t stride; /* in bytes */
} commlib_axis;

/* A tensor that the core has checked. */
typedef struct commlib_layout {
  void* data;
  size_t bytes;
  int32_t dtype;
  int32_t axis_count;       /* zero in C order */
  const commlib_axis* axes; /* innermost first */
} commlib_layout;

/* A range of a tensor's bytes, counted as if it were in C order. */
typedef struct commlib_part {
  size_t offset;
  size_t size;
} commlib_part;

typedef enum commlib_command_kind {
  COMMLIB_COMMAND_ALLREDUCE,
  COMMLIB_COMMAND_REDUCE,
  COMMLIB_COMMAND_REDUCE_SCATTER,
  COMMLIB_COMMAND_BROADCAST,
  COMMLIB_COMMAND_ALLGATHER,
  COMMLIB_COMMAND_EXCHANGE, /* any other collective: `send` and `receive` describe it */
  COMMLIB_COMMAND_SEND,     /* `root` is the peer of these two, and the parts are NULL */
  COMMLIB_COMMAND_RECEIVE
} commlib_command_kind;

/* A call that the ranks agree on. A tensor that this rank does not have has no bytes. */
typedef struct commlib_command {
  commlib_work* work;
  int32_t kind;
  int32_t op;
  int32_t root;
  int32_t overlaps; /* writing `out` could change what is yet to be read of `in` */
  commlib_layout in, out;
  /* By rank: the part of `in` that it gets or reduces, and the part of `out` that comes from it. */
  const commlib_part* send;
  const commlib_part* receive;
} commlib_command;

/* What a communicator takes between hosts. No text is NULL. */
typedef struct commlib_device_route {
  const char* network;      /* as in NCCL_NET; empty to leave it to NCCL */
  const char* site_plugins; /* as in NCCL_NET_PLUGIN; their networks come first */
  const char* advice;       /* for the error if NCCL has none of those networks */
} commlib_device_route;

/* A function that fails leaves its reason with `error`. One that polls returns COMMLIB_PENDING
 * until it returns COMMLIB_OK. One thread at a time uses a communicator. */
typedef struct commlib_device_table {
  const char* (*error)(void); /* of the calling thread */
  commlib_status (*count)(int32_t* devices);

  /* On the caller's thread: marks the point in `stream` from which the tensors may be used.
   * No function holds its thread for longer than `timeout` seconds on this work's behalf. */
  commlib_status (*begin)(int32_t device, void* stream, double timeout, commlib_work** work);
  commlib_device_identity (*identity)(commlib_work* work);
  /* Polls whether the stream has reached that point. */
  commlib_status (*poll_ready)(commlib_work* work);
  /* Once it has: copies a part of a tensor to or from host memory, and waits for that. */
  commlib_status (*copy)(commlib_work* work, const commlib_layout* tensor, commlib_part part,
                         void* host, int to_device);
  /* Memory for a result that has no tensor yet. It belongs to the work. */
  commlib_status (*reserve)(commlib_work* work, size_t bytes, void** data);
  /* On the caller's thread, once the command is launched or if there is none: makes `stream` wait
   * until the command has finished. Unless `result` is NULL, the stream then copies the reserved
   * memory there, and with `block` the function waits for that copy. */
  commlib_status (*hand_over)(commlib_work* work, void* stream, void* result, int block);
  /* Polls whether the device is done with the tensors, also after a failure. */
  commlib_status (*poll_idle)(commlib_work* work);
  void (*end)(commlib_work* work);

  commlib_status (*make_comm_id)(commlib_device_comm_id* id);
  commlib_status (*join)(commlib_work* work, const commlib_device_comm_id* id, int32_t rank,
                         int32_t size, const commlib_device_route* route,
                         commlib_device_comm** comm);
  /* One collective, or messages that advance together. The last start on the device must be
   * launched, and all ranks must start what they share in one order. The first message to or from
   * each peer must start alone. Those with one peer and direction run one after another. */
  commlib_status (*start)(commlib_device_comm* comm, const commlib_command* commands, size_t count);
  /* Polls whether all of the command is queued on the device. */
  commlib_status (*poll_launched)(commlib_device_comm* comm, commlib_work* work);
  /* It must not be called again once it has returned COMMLIB_OK. */
  commlib_status (*poll_finished)(commlib_device_comm* comm, commlib_work* work);
  /* Aborts whatever is left, and polls whether the device is idle. An unfinished command has
   * every bit of its `out` set before a stream can read it, or its bools true. Tell the other
   * ranks first, since their commands may end early too. */
  commlib_status (*poll_aborted)(commlib_device_comm* comm);
  void (*release)(commlib_device_comm* comm);

  /* Copies tensors of one dtype to or from consecutive parts of `fused`, times `scale`. */
  commlib_status (*fuse)(int32_t device, void* stream, const commlib_layout* parts, size_t count,
                         void* fused, double scale, int unpack);
} commlib_device_table;

/* One commlib_create, as the network plugin for NCCL needs it. The fields without a comment are
 * those of commlib_config. */
typedef struct commlib_device_job {
  uint64_t id;        /* not secret */
  const uint8_t* key; /* COMMLIB_KEY_SIZE bytes, for this use alone */
  const char* address;
  uint16_t first_port, last_port;
  int32_t streams;
  int32_t allow_clear;
  uint32_t member; /* this process's rank */
  uint32_t size;
  const char* const* names; /* of all members, for errors */
} commlib_device_job;

/* Any thread may call these. A text is valid until the thread's next call. */
typedef struct commlib_device_network_table {
  /* Copies the job. Returns NULL, or else why it cannot. */
  const char* (*add_job)(const commlib_device_job* job);
  void (*close_job)(uint64_t id, uint32_t member);
  /* Why a connection has failed in the last few seconds; empty if none has. */
  const char* (*recent_failure)(void);
} commlib_device_network_table;

#ifdef __cplusplus
}
#endif

#endif
