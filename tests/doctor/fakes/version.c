/* A libcudart or a libnccl, which knows only its version. */
int FUNCTION(int* version) {
  *version = VERSION;
  return 0;
}
