// The few functions of libnccl.so.2 that a weight transfer calls, on Unix sockets and host memory.
// Where NCCL would hang or copy nonsense, because ranks disagree, these return an error.
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef struct { char internal[128]; } ncclUniqueId;
typedef struct { int rank, size, peers[64]; } Communicator;
typedef struct { long function, count, type, operand; } Call;
enum { SUCCESS = 0, INVALID_USAGE = 5, REMOTE_ERROR = 6 };

static int listener;

static int put(int peer, const void *data, size_t size) {
  return send(peer, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

static int get(int peer, void *data, size_t size) {
  return recv(peer, data, size, MSG_WAITALL) == (ssize_t)size;
}

const char *ncclGetErrorString(int status) {
  return status == REMOTE_ERROR ? "remote process exited" : "invalid usage";
}

int ncclGetUniqueId(ncclUniqueId *id) {
  // The id is an abstract address, which begins with a zero byte as real ids may.
  struct sockaddr_un *address = (struct sockaddr_un *)id;
  *id = (ncclUniqueId){0};
  address->sun_family = AF_UNIX;
  sprintf(address->sun_path + 1, "fake-nccl-%d", getpid());
  listener = socket(AF_UNIX, SOCK_STREAM, 0);
  if (getenv("FAKE_NCCL_FAILS") || bind(listener, (void *)address, sizeof *address)) return INVALID_USAGE;
  return listen(listener, 64);
}

int ncclCommInitRank(Communicator **result, int size, ncclUniqueId id, int rank) {
  Communicator *own = *result = calloc(1, sizeof *own);
  int place[2] = {own->rank = rank, own->size = size};
  if (rank) {
    own->peers[0] = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(own->peers[0], (void *)&id, sizeof(struct sockaddr_un))) return REMOTE_ERROR;
    return put(own->peers[0], place, sizeof place) ? SUCCESS : REMOTE_ERROR;
  }
  for (int joined = 1; joined < size; joined++) {
    int peer = accept(listener, NULL, NULL);
    if (!get(peer, place, sizeof place)) return REMOTE_ERROR;
    if (place[0] >= size || own->peers[place[0]] || place[1] != size) return INVALID_USAGE;
    own->peers[place[0]] = peer;
  }
  return SUCCESS;
}

// Rank 0 waits until all have made the same call, and then sends them its bytes.
static int collective(Communicator *own, Call call, void *data, size_t bytes) {
  if (own->rank)
    return put(own->peers[0], &call, sizeof call) && get(own->peers[0], data, bytes) ? SUCCESS : REMOTE_ERROR;
  for (int rank = 1; rank < own->size; rank++) {
    Call other;
    if (!get(own->peers[rank], &other, sizeof other)) return REMOTE_ERROR;
    if (__builtin_memcmp(&call, &other, sizeof call)) return INVALID_USAGE;
  }
  for (int rank = 1; rank < own->size; rank++)
    if (!put(own->peers[rank], data, bytes)) return REMOTE_ERROR;
  return SUCCESS;
}

int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, Communicator *own, void *stream) {
  return collective(own, (Call){0, count, type, op}, out, 4 * count);
}

int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, Communicator *own, void *stream) {
  return collective(own, (Call){1, count, type, root}, out, count);
}
