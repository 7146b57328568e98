/* What libcommlib asks of a plugin. The plugin NAME is the file libcommlib-NAME.so beside the
 * library, and is opened only when something needs it. */
#ifndef COMMLIB_PLUGIN_H
#define COMMLIB_PLUGIN_H

#include "commlib/commlib.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Raised with every change to the binary layout or the meaning of this table, or to one that it
 * points to. The core takes no other version. */
#define COMMLIB_PLUGIN_ABI 8

typedef struct commlib_plugin {
  uint32_t abi; /* COMMLIB_PLUGIN_ABI; the one field that never moves */
  /* NULL if the plugin can work on this machine, and otherwise why not. */
  const char* (*probe)(void);
  /* A JSON object of what it was built with and what it finds here, even if it cannot work.
   * Both strings are valid until the calling thread's next call of the plugin. */
  const char* (*describe)(void);
  /* What it offers, or NULL: see plugin_transport.h and plugin_device.h. */
  const struct commlib_transport_table* transport;
  const struct commlib_device_table* device;
  const struct commlib_device_network_table* device_network;
} commlib_plugin;

/* The one symbol that the core looks for. */
COMMLIB_API const commlib_plugin* commlib_plugin_entry(void);

#ifdef __cplusplus
}
#endif

#endif
