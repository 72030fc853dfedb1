// `mpi_pingpong BYTES ROUNDS`, on two ranks, prints the microseconds of one message, one way.
// middleware.py builds it when it is needed.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void play(int rank, char* out, char* in, int bytes, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    if (rank == 0) MPI_Send(out, bytes, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, bytes, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, bytes, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
  }
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int bytes = argc == 3 ? atoi(argv[1]) : 0;
  const int rounds = argc == 3 ? atoi(argv[2]) : 0;
  if (ranks != 2 || bytes < 1 || rounds < 1) MPI_Abort(MPI_COMM_WORLD, 2);

  char* out = malloc(bytes);
  char* in = calloc(bytes, 1);
  if (out == NULL || in == NULL) MPI_Abort(MPI_COMM_WORLD, 1);
  memset(out, 'x', bytes);
  play(rank, out, in, bytes, rounds / 10 + 1);
  const double start = MPI_Wtime();
  play(rank, out, in, bytes, rounds);
  const double seconds = MPI_Wtime() - start;
  if (memcmp(out, in, bytes) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
  if (rank == 0) printf("%.4f us\n", 1e6 * seconds / rounds / 2);
  return MPI_Finalize();
}
