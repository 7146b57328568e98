"""Elastic jobs whose workers do nothing but count steps, so that a test can steer them by files."""

import json
import os
import shlex

from spawning import COMMLIB, eventually, python

# Each worker notes its generation in a link named after it. It ends once `stop` exists.
WORKER = """
import json, socket, commlib
from commlib.rendezvous import elastic
driver = elastic.connection()
exec(os.environ.get("BEFORE", ""))
def note(comm, step):
    workers = comm.allgather_object(driver.worker)
    facts = dict(
        pid=os.getpid(), host=socket.gethostname(), slot=driver.slot, workers=workers,
        survivors=driver.survivors, step=step, local_rank=os.environ["LOCAL_RANK"],
    )
    os.symlink(json.dumps(facts), f"draft{driver.worker}")
    os.replace(f"draft{driver.worker}", f"worker{driver.worker}")
comm, step, fresh = commlib.init(), 0, True
while True:
    try:
        if fresh:
            step, fresh = comm.broadcast_object(step), False
            note(comm, step)
        if Path(f"raise{driver.worker}").exists():
            raise KeyError("label")
        votes = comm.allgather_object((driver.changed, Path("stop").exists()))
        changed, stop = map(any, zip(*votes))
        if stop:
            break
        step += 1
        time.sleep(0.02)
    except CommError:
        try:
            comm, fresh = comm.shrink(), True
            changed = not driver.report(comm.members)
        except CommError:
            changed = True
    if changed:
        comm.close()
        comm, fresh = commlib.init(), True
print("done", comm.rank, comm.size)
exec(os.environ.get("AFTER", ""))
"""

DISCOVER = "--host-discovery-script 'cat hosts'"
NO_COOLDOWN = "--blacklist-cooldown-range 0.1 0.2"
LONG_COOLDOWN = "--blacklist-cooldown-range 600 600"


class ElasticJob:
    """A folder in which one elastic job runs. `start` is how a process is started there."""

    def __init__(self, folder, start):
        self.folder, self._start = folder, start

    def run(self, flags, code=WORKER, program=(*COMMLIB, "run"), **env):
        self.job = self._start([*program, *shlex.split(flags), *python(code)], env)
        return self.job

    def set_hosts(self, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / "hosts")

    def touch(self, name):
        (self.folder / name).touch()

    def facts(self, worker):
        link = self.folder / f"worker{worker}"
        return json.loads(os.readlink(link)) if link.is_symlink() else {}

    def generation(self, *workers):
        """Wait until just these workers run, in this order, and return what each has noted."""
        self.until(lambda: all(self.facts(w).get("workers") == list(workers) for w in workers))
        return [self.facts(worker) for worker in workers]

    def wait_for_log(self, text, times=1):
        self.until(lambda: self.job.err.count(text) >= times)

    def until(self, condition):
        try:
            eventually(lambda: condition() or self.job.poll() is not None)
        finally:
            assert condition(), self.job.err

    def finish(self, status=0):
        self.touch("stop")
        return self.job.finish(status)
