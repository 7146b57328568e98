"""One rank of `commlib bench`. Its first argument is the folder that holds mpi4py."""

import sys

from commlib.cli import main

if __name__ == "__main__":
    # Last, so that the peer's environment lends nothing else.
    sys.path.append(sys.argv[1])
    sys.exit(main(["bench", *sys.argv[2:]]))
