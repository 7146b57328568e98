/* Creates a group of one over the transport that its argument names, and prints the outcome.
 * With a second argument, it also prints what a log handler gets. */
#include <commlib/commlib.h>
#include <stdio.h>

static void print_message(void* prefix, int32_t level, int32_t rank, const char* message) {
  printf("%s %d %d %s\n", (const char*)prefix, level, rank, message);
}

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const commlib_config config = {.struct_size = sizeof config,
                                 .size = 1,
                                 .transport = argv[1],
                                 .log_level = COMMLIB_LOG_INFO,
                                 .log = argc > 2 ? print_message : NULL,
                                 .log_context = argv[2]};
  commlib_comm* comm = NULL;
  if (commlib_create(&config, &comm) != COMMLIB_OK) {
    printf("refused: %s\n", commlib_last_error()->message);
    return 0;
  }
  commlib_destroy(comm);
  puts("created");
  return 0;
}
