/* Lossy codecs for float32 values in the host's memory. docs/slow-networks.md defines them. */
#ifndef COMMLIB_CODECS_H
#define COMMLIB_CODECS_H

#include "commlib/commlib.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum commlib_codec_kind {
  COMMLIB_ONEBIT = 0,
  COMMLIB_TOPK = 1,
  COMMLIB_RANDOMK = 2,
  COMMLIB_DITHERING = 3,
  COMMLIB_MINMAX = 4
} commlib_codec_kind;

#define COMMLIB_CODEC_UNSCALED 1u /* one-bit: the signs stand for -1 and 1 */
#define COMMLIB_CODEC_NATURAL 2u  /* dithering: the levels are powers of two */
#define COMMLIB_CODEC_L2 4u       /* dithering: they are fractions of the L2 norm */

/* One-bit, dithering and min-max have one scale for so many values, and round a count up to it. */
#define COMMLIB_CODEC_BLOCK 512

typedef struct commlib_codec {
  size_t struct_size;
  int32_t kind;
  uint32_t flags;
  uint64_t amount;    /* the values that top-k and random-k keep, or dithering's levels; else 0 */
  const char* kernel; /* as in commlib_config; all give the same bits */
  uint32_t seed;      /* of random-k and dithering, for encoding: a message needs none */
  uint32_t reserved;
} commlib_codec;

/* A message's size depends only on the codec and the count, which must be below 2^32. Messages are
 * for ranks of one version of commlib, not for files. They need no alignment. */
COMMLIB_API commlib_status commlib_encoded_size(const commlib_codec* codec, size_t count,
                                                size_t* bytes);

/* If a value is NaN or infinite, or a scale overflows, the whole message decodes to NaN. */
COMMLIB_API commlib_status commlib_encode(const commlib_codec* codec, const float* values,
                                          size_t count, void* message, size_t bytes);

/* Stores `weight` times the message in `values`, or with `add` adds it to them. */
COMMLIB_API commlib_status commlib_decode(const commlib_codec* codec, const void* message,
                                          size_t bytes, float* values, size_t count, float weight,
                                          int add);

/* Sets `finite` to whether no value is NaN or infinite. */
COMMLIB_API commlib_status commlib_all_finite(const float* values, size_t count, int* finite);

#ifdef __cplusplus
}
#endif

#endif
