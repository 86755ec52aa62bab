/* A job that keeps summing while one of its ranks is killed and replaced. See README.md. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <tutti.h>
#include <unistd.h>

enum { kRanks = 4, kSteps = 12, kCount = 1000, kVictim = 2, kFatalStep = 4, kStepsShortHanded = 3 };

/* What a replacement needs in order to join. */
struct JoinInfo {
  ncclUniqueId id;
  int rank;
  int step;
};

static void require(int condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "recovery: %s failed. %s\n", what, ncclGetLastError(NULL));
  exit(1);
}

#define MUST(call) require((call) == ncclSuccess, #call)

static int rankIn(ncclComm_t comm) {
  int rank = 0;
  MUST(ncclCommUserRank(comm, &rank));
  return rank;
}

static int sizeOf(ncclComm_t comm) {
  int size = 0;
  MUST(ncclCommCount(comm, &size));
  return size;
}

/* One step of work. On host memory the call itself returns the error. */
static ncclResult_t sumAndCheck(ncclComm_t comm, int step) {
  int input[kCount];
  int output[kCount];
  const int rank = rankIn(comm);
  const int size = sizeOf(comm);
  for (int i = 0; i < kCount; ++i) input[i] = (rank + 1) * (step + i);
  const ncclResult_t result = ncclAllReduce(input, output, kCount, ncclInt32, ncclSum, comm, NULL);
  if (result != ncclSuccess) return result;
  for (int i = 0; i < kCount; ++i) require(output[i] == size * (size + 1) / 2 * (step + i), "checking the sum");
  if (rank == 0) printf("step %d: %d ranks, sum correct\n", step, size);
  return ncclSuccess;
}

/* Gives a communicator of the survivors, and moves `step` back to the first that any of them lacks. */
static ncclComm_t shrink(ncclComm_t comm, int* step) {
  int failed[kRanks];
  int count = 0;
  MUST(tuttiCommGetFailedRanks(comm, failed, &count));
  ncclComm_t survivors = NULL;
  MUST(tuttiCommShrinkToSurvivors(comm, &survivors, NULL));
  MUST(ncclCommDestroy(comm));
  /* A death may reach one rank inside a step that another has finished. */
  MUST(ncclAllReduce(step, step, 1, ncclInt32, ncclMin, survivors, NULL));
  if (rankIn(survivors) == 0) {
    for (int i = 0; i < count; ++i) printf("lost rank %d\n", failed[i]);
  }
  return survivors;
}

static ncclComm_t grow(ncclComm_t comm, int step, int toReplacement) {
  struct JoinInfo joinInfo = {.rank = sizeOf(comm), .step = step};
  const int isRoot = rankIn(comm) == 0;
  if (isRoot) {
    MUST(ncclCommGetUniqueId(comm, &joinInfo.id));
    require(write(toReplacement, &joinInfo, sizeof joinInfo) == sizeof joinInfo, "sending the id");
  }
  ncclComm_t grown = NULL;
  MUST(ncclCommGrow(comm, sizeOf(comm) + 1, isRoot ? &joinInfo.id : NULL, -1, &grown, NULL));
  MUST(ncclCommDestroy(comm));
  return grown;
}

static void iterate(ncclComm_t comm, int step, int dies, int toReplacement) {
  int growAt = -1;
  while (step < kSteps) {
    if (dies && step == kFatalStep) raise(SIGKILL);
    if (step == growAt) comm = grow(comm, step, toReplacement);
    const ncclResult_t result = sumAndCheck(comm, step);
    if (result == ncclSuccess) {
      ++step;
    } else {
      require(result == ncclRemoteError, "the all-reduce");
      comm = shrink(comm, &step);
      growAt = step + kStepsShortHanded;
    }
  }
  require(sizeOf(comm) == kRanks, "growing back");
  MUST(ncclCommDestroy(comm));
}

static void runOriginalRank(ncclUniqueId id, int rank, int toReplacement) {
  ncclComm_t comm = NULL;
  MUST(ncclCommInitRank(&comm, kRanks, id, rank));
  iterate(comm, 0, rank == kVictim, toReplacement);
}

static void runReplacement(int fromJob) {
  struct JoinInfo joinInfo;
  require(read(fromJob, &joinInfo, sizeof joinInfo) == sizeof joinInfo, "receiving the id");
  ncclComm_t comm = NULL;
  MUST(ncclCommGrow(NULL, joinInfo.rank + 1, &joinInfo.id, joinInfo.rank, &comm, NULL));
  iterate(comm, joinInfo.step, 0, -1);
}

static int isChild(void) {
  const pid_t pid = fork();
  require(pid >= 0, "fork");
  return pid == 0;
}

/* The launcher: starts the ranks, and another for each that is killed. */
int main(void) {
  setenv("TUTTI_DEVICE", "host", 1);
  setvbuf(stdout, NULL, _IOLBF, 0);
  int joinPipe[2];
  require(pipe(joinPipe) == 0, "pipe");
  ncclUniqueId id;
  MUST(ncclGetUniqueId(&id));
  for (int rank = 0; rank < kRanks; ++rank) {
    if (!isChild()) continue;
    runOriginalRank(id, rank, joinPipe[1]);
    return 0;
  }
  close(joinPipe[1]);

  int finished = 0;
  int replaced = 0;
  for (int status = 0; wait(&status) > 0;) {
    if (status == 0) ++finished;
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL) continue;
    ++replaced;
    if (!isChild()) continue;
    runReplacement(joinPipe[0]);
    return 0;
  }
  printf("%d ranks finished, %d replaced\n", finished, replaced);
  return finished == kRanks && replaced == 1 ? 0 : 1;
}
