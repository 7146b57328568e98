"""One rank of `commlib bench`. Its first argument is the folder that holds mpi4py."""

import sys

from commlib.cli import main

if __name__ == "__main__":
    # Last, so that nothing else comes from the peer's environment.
    sys.path.append(sys.argv[1])
    sys.exit(main(["bench", *sys.argv[2:]]))
