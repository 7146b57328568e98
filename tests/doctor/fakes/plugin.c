/* A plugin that reports the variables UCX_FACTS and UCX_PROBLEM or, built with CUDA defined, the
 * libraries that it was given and CUDA_PROBLEM. */
#include <commlib/plugin.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef CUDA
int cudaRuntimeGetVersion(int* version);
int ncclGetVersion(int* version);

static const char* probe(void) { return getenv("CUDA_PROBLEM"); }

static const char* describe(void) {
  static char facts[256];
  int runtime, nccl;
  cudaRuntimeGetVersion(&runtime);
  ncclGetVersion(&nccl);
  snprintf(facts, sizeof facts,
           "{\"runtime\": %d, \"driver\": 0, \"nccl\": %d, \"nccl_built\": 22703,"
           " \"architectures\": [120, 75, 100, 80], \"ptx\": [121]}",
           runtime, nccl);
  return facts;
}
#else
static const char* probe(void) { return getenv("UCX_PROBLEM"); }

static const char* describe(void) {
  if (!getenv("UCX_FACTS")) raise(SIGSEGV);
  return getenv("UCX_FACTS");
}
#endif

const commlib_plugin* commlib_plugin_entry(void) {
  static const commlib_plugin table = {COMMLIB_PLUGIN_ABI, probe, describe};
  return &table;
}
