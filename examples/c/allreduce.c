/* Two processes sum an array with the C API.
 *
 *   cmake -S examples/c -B example -DCMAKE_PREFIX_PATH="$CONDA_PREFIX"
 *   cmake --build example
 *   example/allreduce
 */
#include <commlib/commlib.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { COUNT = 1000 };

struct link {
  int rank;
  int socket;
};

/* A program supplies its own rendezvous. For two, a socket pair will do. */
static int allgather(void* context, const void* mine, void* all, size_t bytes) {
  const struct link* link = context;
  char* slots = all;
  memcpy(slots + link->rank * bytes, mine, bytes);
  if (send(link->socket, mine, bytes, MSG_NOSIGNAL) != (ssize_t)bytes) return 1;
  return recv(link->socket, slots + (1 - link->rank) * bytes, bytes, MSG_WAITALL) != (ssize_t)bytes;
}

static int run(struct link link) {
  const commlib_config config = {.struct_size = sizeof config,
                                 .rank = link.rank,
                                 .size = 2,
                                 .allgather = allgather,
                                 .context = &link};
  float values[COUNT];
  for (int i = 0; i < COUNT; ++i) values[i] = (float)(i * (link.rank + 1));
  const int64_t shape[] = {COUNT};
  const commlib_tensor tensor = {
      .data = values, .dtype = COMMLIB_FLOAT32, .ndim = 1, .shape = shape};

  commlib_comm* comm = NULL;
  commlib_status status = commlib_create(&config, &comm);
  if (status == COMMLIB_OK) {
    status = commlib_allreduce(comm, &tensor, &tensor, COMMLIB_SUM, NULL);
    commlib_destroy(comm);
  }
  if (status != COMMLIB_OK) {
    fprintf(stderr, "rank %d: %s\n", link.rank, commlib_last_error()->message);
    return 1;
  }

  int right = 0;
  for (int i = 0; i < COUNT; ++i) right += values[i] == (float)(3 * i);
  printf("rank %d: %d of %d sums are right\n", link.rank, right, COUNT);
  return right != COUNT;
}

int main(void) {
  int sockets[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) != 0) {
    perror("socketpair");
    return 1;
  }
  /* Before commlib_create: a communicator does not survive a fork. */
  const pid_t child = fork();
  if (child < 0) {
    perror("fork");
    return 1;
  }
  const int rank = child == 0;
  close(sockets[1 - rank]);
  const int failed = run((struct link){rank, sockets[rank]});
  close(sockets[rank]);
  if (rank == 1) return failed;

  int status = 0;
  return waitpid(child, &status, 0) != child || status != 0 || failed;
}
