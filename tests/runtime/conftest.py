import pytest
from spawning import eventually
from ssh_jobs import Site


@pytest.fixture
def site(ssh_cluster, spawn):
    cluster, servers = ssh_cluster
    yield Site(cluster, servers, spawn)
    try:
        eventually(lambda: not servers.strays())  # However a job ends, nothing is left anywhere.
    finally:
        servers.kill_strays()
