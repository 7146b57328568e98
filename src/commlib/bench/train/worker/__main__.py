"""One rank of the job in the folder that the argument names."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from .protocol import WorkerSpec
from .serving import serve


def start(folder: Path) -> object:
    spec = WorkerSpec.load(folder)
    # Before any library starts a thread, which would keep the old binding.
    if spec.cores is not None:
        os.sched_setaffinity(0, spec.cores)
    # Imported late, so that a missing PyTorch is reported like any other failure.
    from .rank import Rank

    return Rank(spec, folder)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), lambda: start(Path(sys.argv[1])))
