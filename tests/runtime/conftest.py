import pytest
from spawning import eventually
from ssh_jobs import SshCluster


@pytest.fixture
def site(ssh_cluster, spawn):
    cluster, servers = ssh_cluster
    yield SshCluster(cluster, servers, spawn)
    try:
        eventually(lambda: not servers.leftovers())  # However a job ends, nothing is left anywhere.
    finally:
        servers.kill_leftovers()
