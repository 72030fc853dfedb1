// An MPI program that checks every word it receives. Its arguments name the parts to run.
// Each call gets fresh buffers, so a registration cache that misses an event delivers stale words.
#define _GNU_SOURCE
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t Word;
#define WORD MPI_UINT64_T
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/// Inline, eager, around the rendezvous thresholds, and several MiB.
static const int counts[] = {1, 100, 1531, 9000, 70001, 400003};

static int rank, ranks, left, right;
/// Makes the words of each step differ from those of all others.
static Word step;

static void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "rank %d, step %lu: %s failed\n", rank, (unsigned long)step, what);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

/// Sums of these stay far from overflow.
static Word word_of(int origin, size_t index) {
  return (step << 44) + ((Word)origin << 36) + index;
}

static Word sum_of(size_t index) {
  Word sum = 0;
  for (int origin = 0; origin < ranks; ++origin) sum += word_of(origin, index);
  return sum;
}

static Word* fill(Word* words, size_t count) {
  require(words != NULL && words != MAP_FAILED, "allocation");
  for (size_t at = 0; at < count; ++at) words[at] = word_of(rank, at);
  return words;
}

static Word* fresh(size_t count) { return fill(malloc(count * sizeof(Word)), count); }

static bool came_from(int origin, size_t first, const Word* words, size_t count) {
  for (size_t at = 0; at < count; ++at) {
    if (words[at] != word_of(origin, first + at)) return false;
  }
  return true;
}

static bool are_sums(const Word* words, size_t count) {
  for (size_t at = 0; at < count; ++at) {
    if (words[at] != sum_of(at)) return false;
  }
  return true;
}

static bool are_zero(const Word* words, size_t count) {
  return words[0] == 0 && memcmp(words, words + 1, (count - 1) * sizeof(Word)) == 0;
}

static void broadcast(int count) {
  const int root = (int)(++step % ranks);
  Word* words = fresh(count);
  MPI_Bcast(words, count, WORD, root, MPI_COMM_WORLD);
  require(came_from(root, 0, words, count), "MPI_Bcast");
  free(words);
}

static void reduce_to_all(int count) {
  ++step;
  Word *out = fresh(count), *in = fresh(count);
  MPI_Allreduce(out, in, count, WORD, MPI_SUM, MPI_COMM_WORLD);
  require(are_sums(in, count), "MPI_Allreduce");
  free(out);
  free(in);
}

static void gather_to_all(int count) {
  ++step;
  Word *out = fresh(count), *in = fresh((size_t)count * ranks);
  MPI_Allgather(out, count, WORD, in, count, WORD, MPI_COMM_WORLD);
  for (int origin = 0; origin < ranks; ++origin)
    require(came_from(origin, 0, in + (size_t)origin * count, count), "MPI_Allgather");
  free(out);
  free(in);
}

static void all_to_all(int count) {
  ++step;
  Word *out = fresh((size_t)count * ranks), *in = fresh((size_t)count * ranks);
  MPI_Alltoall(out, count, WORD, in, count, WORD, MPI_COMM_WORLD);
  for (int origin = 0; origin < ranks; ++origin) {
    require(came_from(origin, (size_t)rank * count, in + (size_t)origin * count, count),
            "MPI_Alltoall");
  }
  free(out);
  free(in);
}

static void collectives(void) {
  for (size_t at = 0; at < COUNT_OF(counts); ++at) {
    broadcast(counts[at]);
    reduce_to_all(counts[at]);
    gather_to_all(counts[at]);
    all_to_all(counts[at]);
  }
}

/// Fills both halves, and passes the first to the second half of the next rank.
static void pass_on(Word* words, size_t count, const char* what) {
  const int half = (int)(count / 2);
  ++step;
  fill(words, count);
  MPI_Sendrecv(words, half, WORD, right, 0, words + half, half, WORD, left, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
  require(came_from(left, 0, words + half, half), what);
}

static bool holds_last_pass(const Word* words, size_t count) {
  return came_from(rank, 0, words, count / 2) && came_from(left, 0, words + count / 2, count / 2);
}

static void reallocations(void) {
  static const size_t sizes[] = {4096, 40000, 300000, 310000, 90000, 700000, 20000, 600000};
  Word* words = NULL;
  size_t before = 0;
  for (size_t at = 0; at < COUNT_OF(sizes); before = sizes[at++]) {
    words = realloc(words, sizes[at] * sizeof(Word));
    require(sizes[at] < before || holds_last_pass(words, before), "keeping words in realloc");
    pass_on(words, sizes[at], "a message after realloc");
  }
  free(words);
}

static Word* map_at(void* address, size_t size) {
  return mmap(address, size, PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | (address != NULL ? MAP_FIXED : 0), -1, 0);
}

/// Changes the pages under a buffer that the library has just registered, in each way.
static void mappings(void) {
  const size_t count = 128 * 1024, size = count * sizeof(Word);
  Word* words = map_at(NULL, size);
  pass_on(words, count, "a message from a mapping");

  require(madvise(words, size, MADV_DONTNEED) == 0 && are_zero(words, count), "MADV_DONTNEED");
  pass_on(words, count, "a message after MADV_DONTNEED");

  require(munmap(words, size) == 0 && map_at(words, size) == words, "mapping anew");
  pass_on(words, count, "a message after munmap");

  Word* grown = mremap(words, size, 2 * size, MREMAP_MAYMOVE);
  require(grown != MAP_FAILED && holds_last_pass(grown, count) && are_zero(grown + count, count),
          "mremap");
  pass_on(grown, 2 * count, "a message after mremap");
  require(munmap(grown, 2 * size) == 0, "munmap");
}

static void memory(void) {
  for (int round = 0; round < 2; ++round) {
    reallocations();
    mappings();
  }
}

static void put_get_and_accumulate(int count) {
  ++step;
  Word *exposed = fresh(count), *local = fresh(count);
  MPI_Win window;
  MPI_Win_create(exposed, count * (MPI_Aint)sizeof(Word), sizeof(Word), MPI_INFO_NULL,
                 MPI_COMM_WORLD, &window);
  MPI_Win_fence(0, window);
  MPI_Get(local, count, WORD, right, 0, count, WORD, window);
  MPI_Win_fence(0, window);
  require(came_from(right, 0, local, count), "MPI_Get");

  ++step;
  MPI_Put(fill(local, count), count, WORD, right, 0, count, WORD, window);
  MPI_Win_fence(0, window);
  require(came_from(left, 0, exposed, count), "MPI_Put");

  memset(exposed, 0, count * sizeof(Word));
  MPI_Win_fence(0, window);
  for (int target = 0; target < ranks; ++target)
    MPI_Accumulate(local, count, WORD, target, 0, count, WORD, MPI_SUM, window);
  MPI_Win_fence(0, window);
  require(are_sums(exposed, count), "MPI_Accumulate");
  MPI_Win_free(&window);
  free(exposed);
  free(local);
}

/// All ranks draw tickets from one counter: each number must be drawn exactly once.
static void tickets(void) {
  const Word each = 50, all = each * ranks, one = 1;
  Word* counter = calloc(1, sizeof(Word));
  MPI_Win window;
  MPI_Win_create(counter, sizeof(Word), sizeof(Word), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  MPI_Win_lock_all(0, window);
  Word sum = 0;
  for (Word drawn = 0; drawn < each; ++drawn) {
    Word ticket = 0;
    MPI_Fetch_and_op(&one, &ticket, WORD, 0, 0, MPI_SUM, window);
    MPI_Win_flush(0, window);
    sum += ticket;
  }
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, WORD, MPI_SUM, MPI_COMM_WORLD);
  require(sum == all * (all - 1) / 2, "MPI_Fetch_and_op");

  const Word mine = rank;
  Word found = 0;
  // Open MPI 4.1's osc/rdma follows a null pointer when a rank swaps in its own window.
  if (rank != 0) MPI_Compare_and_swap(&mine, &all, &found, WORD, 0, 0, window);
  MPI_Win_unlock_all(window);
  int winners = found == all;
  MPI_Allreduce(MPI_IN_PLACE, &winners, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  require(winners == 1, "MPI_Compare_and_swap");
  MPI_Win_free(&window);
  free(counter);
}

static void one_sided(void) {
  put_get_and_accumulate(counts[1]);
  put_get_and_accumulate(counts[COUNT_OF(counts) - 1]);
  tickets();
}

/// Every barrier needs every rank to get a core.
static void barriers(void) {
  for (int round = 0; round < 300; ++round) MPI_Barrier(MPI_COMM_WORLD);
}

static const struct {
  const char* name;
  void (*run)(void);
} parts[] = {
    {"collectives", collectives},
    {"memory", memory},
    {"one-sided", one_sided},
    {"barriers", barriers},
};

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  left = (rank + ranks - 1) % ranks;
  right = (rank + 1) % ranks;
  for (int argument = 1; argument < argc; ++argument) {
    size_t at = 0;
    while (at < COUNT_OF(parts) && strcmp(parts[at].name, argv[argument]) != 0) ++at;
    require(at < COUNT_OF(parts), "finding the part");
    parts[at].run();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%s: correct on %d ranks\n", parts[at].name, ranks);
    fflush(stdout);
  }
  return MPI_Finalize();
}
