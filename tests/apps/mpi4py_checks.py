"""Each rank sends a mebibyte to its right neighbour, and then puts one there."""

import random

from mpi4py import MPI

SIZE = 1 << 20
world = MPI.COMM_WORLD
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size


def bytes_of(rank, step):
    return random.Random(f"{rank} {step}").randbytes(SIZE)


assert world.sendrecv(bytes_of(world.rank, "send"), right, source=left) == bytes_of(left, "send")

memory, source = bytearray(SIZE), bytes_of(world.rank, "put")
window = MPI.Win.Create(memory, comm=world)
window.Fence()
window.Put(source, right)
window.Fence()
assert memory == bytes_of(left, "put")
window.Free()

passed = world.reduce(1)
if world.rank == 0:
    print(f"correct on {passed} ranks")
