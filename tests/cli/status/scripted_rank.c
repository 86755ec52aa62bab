// A process of a job, which makes the calls that its standard input names, one a line:
//   id | join ID RANKS RANK | reduce COMM COUNT | send COMM PEER | recv COMM PEER | destroy | sleep MS | report
// COMM counts the communicators that it has joined, from 0. Its arguments are only there to be seen.
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kMostCommunicators = 64, kMostFloats = 1024 };

static ncclResult_t printId(void) {
  ncclUniqueId id;
  const ncclResult_t result = ncclGetUniqueId(&id);
  for (size_t i = 0; i < sizeof id.internal; ++i) printf("%02x", (unsigned char)id.internal[i]);
  printf("\n");
  return result;
}

static ncclUniqueId parseId(const char* hex) {
  ncclUniqueId id;
  for (size_t i = 0; i < sizeof id.internal; ++i) {
    const char digits[] = {hex[2 * i], hex[2 * i + 1], '\0'};
    id.internal[i] = (char)strtol(digits, NULL, 16);
  }
  return id;
}

int main(void) {
  ncclComm_t comms[kMostCommunicators];
  int joined = 0;
  float data[kMostFloats] = {0};
  int failures = 0;
  char line[512];
  while (fgets(line, sizeof line, stdin) != NULL) {
    char hex[2 * sizeof(ncclUniqueId) + 1];
    int first = 0;
    int second = 0;
    ncclResult_t result = ncclSuccess;
    if (strcmp(line, "id\n") == 0) {
      result = printId();
    } else if (sscanf(line, "join %256s %d %d", hex, &first, &second) == 3) {
      result = ncclCommInitRank(&comms[joined++], first, parseId(hex), second);
    } else if (sscanf(line, "reduce %d %d", &first, &second) == 2) {
      result = ncclAllReduce(data, data, second, ncclFloat32, ncclSum, comms[first], NULL);
    } else if (sscanf(line, "send %d %d", &first, &second) == 2) {
      result = ncclSend(data, 1, ncclFloat32, second, comms[first], NULL);
    } else if (sscanf(line, "recv %d %d", &first, &second) == 2) {
      result = ncclRecv(data, 1, ncclFloat32, second, comms[first], NULL);
    } else if (strcmp(line, "destroy\n") == 0 && joined > 0) {
      result = ncclCommDestroy(comms[--joined]);
    } else if (sscanf(line, "sleep %d", &first) == 1) {
      usleep(first * 1000);
    } else if (strcmp(line, "report\n") == 0) {
      printf("%d failed\n", failures);
    } else {
      abort();
    }
    failures += result != ncclSuccess;
    fflush(stdout);
  }
  while (joined > 0) ncclCommDestroy(comms[--joined]);
  return failures > 0;
}
