/* A libcuda for GPUs that are not there. Variables decide what it finds:
 *   GPUS      compute capabilities, as in "75 120"
 *   MODE      their compute mode
 *   DRIVER    the CUDA version that it supports
 *   INIT      what cuInit returns, or: crash, abort, exit, hang, chatter */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char* text(const char* name) { return getenv(name) ? getenv(name) : ""; }

static int capability(int device) {
  char* rest = (char*)text("GPUS");
  int found = 0;
  for (int i = 0; i <= device; ++i) found = (int)strtol(rest, &rest, 10);
  return found;
}

int cuInit(unsigned flags) {
  const char* how = text("INIT");
  if (!strcmp(how, "crash")) raise(SIGSEGV);
  if (!strcmp(how, "abort")) {
    fputs("last words \033[2J\xff [red]\n", stderr);
    abort();
  }
  if (!strcmp(how, "exit")) exit(0);
  if (!strcmp(how, "hang")) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d", getpid());
    signal(SIGTERM, SIG_IGN);
    if (symlink(pid, "pid0") == 0) sleep(100);
  }
  if (!strcmp(how, "chatter")) {
    for (int i = 0; i < 20000; ++i) puts("{\"result\": \xff babble");
    fflush(stdout);
  }
  if (atoi(how)) return atoi(how);
  return capability(0) ? 0 : 100;
}

int cuDriverGetVersion(int* version) {
  if (atoi(text("INIT")) == 34) return 34; /* as the toolkit's stub does */
  *version = getenv("DRIVER") ? atoi(text("DRIVER")) : 12090;
  return 0;
}

int cuGetErrorName(int error, const char** name) {
  if (error != 803) return 1;
  *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
  return 0;
}

int cuDeviceGetCount(int* count) {
  for (*count = 0; capability(*count);) ++*count;
  return 0;
}

/* A handle is not an ordinal. */
int cuDeviceGet(int* device, int ordinal) {
  *device = 100 + ordinal;
  return 0;
}

int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "Model %d", capability(device - 100));
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 20:
      *value = atoi(text("MODE"));
      return 0;
    case 75:
      *value = capability(device - 100) / 10;
      return 0;
    case 76:
      *value = capability(device - 100) % 10;
      return 0;
    case 116:
      *value = 1;
      return 0;
    default:
      return 1;
  }
}
