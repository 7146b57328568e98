"""A master hands tasks of uneven length to whichever worker is ready. Together they count primes.

    commlib run -n 4 python examples/master_workers.py

Rank 0 is the master, and the other ranks are workers. A message's tag says what it is for.
"""

import math

import commlib

MASTER = 0
READY, RESULT, TASK, STOP = range(4)
LIMIT = 100_000
STEP = 5_000


def count_primes(numbers: range) -> int:
    return sum(n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)


def master(comm: commlib.Communicator) -> None:
    tasks = [range(start, start + STEP) for start in range(0, LIMIT, STEP)]
    primes, workers = 0, comm.size - 1
    status = commlib.Status()
    while workers:
        # This raises PeerLostError if a worker dies, so the master never waits for it in vain.
        result = comm.recv_object(commlib.ANY, commlib.ANY, status=status)
        if status.tag == RESULT:
            primes += result
        if tasks:
            comm.send_object(tasks.pop(), status.src, TASK)
        else:
            comm.send_object(None, status.src, STOP)
            workers -= 1
    print(f"{primes} primes below {LIMIT}")


def worker(comm: commlib.Communicator) -> None:
    comm.send_object(None, MASTER, READY)
    while comm.probe(MASTER).tag == TASK:
        numbers = comm.recv_object(MASTER, TASK)
        comm.send_object(count_primes(numbers), MASTER, RESULT)
    comm.recv_object(MASTER, STOP)


if __name__ == "__main__":
    with commlib.init() as comm:
        if comm.size < 2:
            raise SystemExit("a master needs workers: start this with `commlib run -n 2` or more")
        if comm.rank == MASTER:
            master(comm)
        else:
            worker(comm)
