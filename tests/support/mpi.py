"""An MPI program that prints each rank's place. With an argument, it never ends."""

PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
/* Over TCP, MPICH 4.0 can deadlock in MPI_Finalize, under any launcher: a rank waits for UCX to
   close a connection whose peer is in the last barrier already, and answers no more. This takes
   the place of UCX's function, so that connections end with the process. */
void *ucp_disconnect_nb(void *endpoint) { return NULL; }
int main(int count, char **words) {
    int rank, size, sum;
    char host[64];
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("%d of %d on %s: %d\n", rank, size, host, sum);
    fflush(stdout);
    if (count > 1) pause();
    return MPI_Finalize();
}
"""
