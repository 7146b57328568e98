/* A plugin that carries messages between ranks.
 *
 * A network is what one commlib_create opens. A worker is one communicator's endpoint on it. The
 * core passes the workers' addresses around, and learns of lost ranks, by its own means. One thread
 * at a time calls a worker, though not always the same one.
 *
 * A function that returns a string gives NULL for success, and otherwise the reason. Unless said
 * otherwise, a string is valid until the calling thread's next call of the plugin. */
#ifndef COMMLIB_PLUGIN_TRANSPORT_H
#define COMMLIB_PLUGIN_TRANSPORT_H

#include <stdbool.h>

#include "commlib/plugin.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The width of the tags that a plugin is given. */
#define COMMLIB_TAG_BITS 40

typedef struct commlib_network commlib_network;
typedef struct commlib_worker commlib_worker;

/* A network to other hosts that is faster than TCP. */
typedef struct commlib_fabric {
  const char* name;    /* for people too; ranks that give the same one may reach each other */
  const char* devices; /* this rank's on it, for commlib_network_config */
  uint32_t mbps;       /* their rate */
} commlib_fabric;

/* It is valid for as long as a string. */
typedef struct commlib_fabric_info {
  const commlib_fabric* fabrics; /* the best first; they may overlap */
  size_t count;
  const char* problem; /* without a fabric, why not */
  bool has_hardware;   /* the hardware is there, so the problem deserves a warning */
} commlib_fabric_info;

typedef enum commlib_scope {
  COMMLIB_ONE_HOST = 0,    /* nothing may be open to other hosts */
  COMMLIB_FABRIC_ONLY = 1, /* between hosts, over `devices` */
  COMMLIB_ANY_NETWORK = 2  /* between hosts, over those or the interface that has `address` */
} commlib_scope;

typedef struct commlib_network_config {
  commlib_scope scope;
  const char* devices; /* those of a commlib_fabric, or empty */
  int32_t size;        /* the ranks of the job */
  const char* address; /* a numeric IP */
  /* Takes the plugin's log messages, at a commlib_log_level, until the network is closed. */
  void (*log)(const void* context, int32_t level, const char* message);
  const void* context;
  uint16_t first_port, last_port; /* the TCP ports to listen on; zeros for any */
} commlib_network_config;

typedef struct commlib_worker_config {
  int32_t rank;
  int32_t size;
  size_t window; /* the bytes that one peer may send before anybody has asked for them */
  /* The worker calls these three from within its own functions, and they do not call it. */
  /* A transfer is done, and its message had `size` bytes. */
  void (*finish)(void* transfer, size_t size);
  /* Where a receive's message goes, once its size is known. */
  void* (*make_room)(void* transfer, size_t size);
  /* A message has arrived for which no receive is posted. One peer's come in their order. */
  void (*announce)(void* context, int32_t peer, uint64_t tag);
  void* context;
} commlib_worker_config;

typedef struct commlib_transport_table {
  /* `local_rank` spreads a host's ranks over equally good devices. */
  commlib_fabric_info (*find_fabrics)(int32_t local_rank);
  const char* (*open_network)(const commlib_network_config* config, commlib_network** network);
  /* After all of its workers. */
  void (*close_network)(commlib_network* network);

  const char* (*open_worker)(commlib_network* network, const commlib_worker_config* config,
                             commlib_worker** worker);
  /* Waits for no peer. */
  void (*close_worker)(commlib_worker* worker);
  /* What a peer needs to connect. It lives as long as the worker. */
  const void* (*address)(commlib_worker* worker, size_t* size);
  /* Once for each peer, before the first transfer in either direction. */
  void (*connect)(commlib_worker* worker, int32_t peer, const void* address);
  /* The peer is gone: stops waiting for it. */
  void (*disconnect)(commlib_worker* worker, int32_t peer);
  /* Why the connection to a peer has failed, or NULL. Its transfers then never complete. */
  const char* (*failure)(commlib_worker* worker, int32_t peer);

  /* Messages with the same peer and tag match in order. These two never wait: they, or a later
   * progress, pass `transfer` to finish. Until then, or abandon, its data stays in place.
   * `expected` says that the peer receives such messages promptly, in the order of their sending.
   * A message of more than `most` bytes is a failure of the connection. */
  void (*send)(commlib_worker* worker, int32_t peer, uint64_t tag, const void* data, size_t size,
               bool expected, void* transfer);
  void (*receive)(commlib_worker* worker, int32_t peer, uint64_t tag, size_t most, void* transfer);
  /* Withdraws a receive, unless a message has been matched with it. Returns whether it has. */
  bool (*cancel)(commlib_worker* worker, int32_t peer, uint64_t tag, void* transfer);
  /* Moves what can be moved without waiting, and returns whether there was any. */
  bool (*progress)(commlib_worker* worker);
  /* Whether every transfer is done. */
  bool (*is_idle)(commlib_worker* worker);
  /* A descriptor that turns readable with the next event, or -1 if progress is due already. */
  int (*arm)(commlib_worker* worker);

  /* Whether all that was sent is with its receivers. Ask again after progress; send no more. */
  bool (*flush)(commlib_worker* worker);
  /* Cancels every transfer. When it returns, neither side touches their memory again. */
  void (*abandon)(commlib_worker* worker);
} commlib_transport_table;

#ifdef __cplusplus
}
#endif

#endif
