/* Stands in for the RDMA cards that a test machine lacks, as far as listing them goes. Each word of
 * STAND_IN_PORTS is a card with one port, in libibverbs' numbers:
 *   NAME,STATE,TRANSPORT,LINK_LAYER,WIDTH,SPEED,SPEED_EX,SUBNET,SM_LID
 * A state of zero is a card that cannot be opened. Its sysfs folder is under SYSFS_PATH. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CARDS = 8 };

static struct card {
  struct ibv_device device;
  struct verbs_context verbs;
  int state, link_layer, width, speed, speed_ex, subnet, sm_lid;
} cards[MAX_CARDS];

static int query_port(struct ibv_context* context, uint8_t number, struct ibv_port_attr* port,
                      size_t size) {
  const struct card* card = (const struct card*)context->device;
  memset(port, 0, size);
  port->state = card->state;
  port->link_layer = card->link_layer;
  port->active_width = card->width;
  port->active_speed = card->speed;
  port->sm_lid = card->sm_lid;
  /* active_speed_ex, which older headers lack. */
  const size_t offset = offsetof(struct ibv_port_attr, port_cap_flags2) + 4;
  if (size > offset) memcpy((char*)port + offset, &card->speed_ex, 4);
  return 0;
}

struct ibv_device** ibv_get_device_list(int* count) {
  struct ibv_device** list = calloc(MAX_CARDS + 1, sizeof *list);
  const char* text = getenv("STAND_IN_PORTS");
  int found = 0;
  for (int length = 0; found < MAX_CARDS; ++found, text += length) {
    struct card* card = &cards[found];
    if (sscanf(text, " %63[^,],%d,%d,%d,%d,%d,%d,%d,%d%n", card->device.name, &card->state,
               &card->device.transport_type, &card->link_layer, &card->width, &card->speed,
               &card->speed_ex, &card->subnet, &card->sm_lid, &length) != 9) {
      break;
    }
    snprintf(card->device.ibdev_path, sizeof card->device.ibdev_path, "%s/class/infiniband/%s",
             getenv("SYSFS_PATH"), card->device.name);
    card->verbs.sz = sizeof card->verbs;
    card->verbs.query_port = query_port;
    card->verbs.context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    list[found] = card->verbs.context.device = &card->device;
  }
  if (count) *count = found;
  return list;
}

void ibv_free_device_list(struct ibv_device** list) { free(list); }

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct card* card = (struct card*)device;
  if (card->state) return &card->verbs.context;
  errno = EACCES;
  return NULL;
}

int ibv_close_device(struct ibv_context* context) { return 0; }

int ibv_query_device(struct ibv_context* context, struct ibv_device_attr* attributes) {
  *attributes = (struct ibv_device_attr){.phys_port_cnt = 1};
  return 0;
}

int ibv_query_gid(struct ibv_context* context, uint8_t number, int index, union ibv_gid* gid) {
  const struct card* card = (const struct card*)context->device;
  /* The second half is the port's own. */
  *gid = (union ibv_gid){.raw = {0xfe, 0x80, [7] = card->subnet, [15] = card->device.name[0]}};
  return 0;
}
