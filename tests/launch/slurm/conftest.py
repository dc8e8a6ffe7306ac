import pytest

from tests.launch.slurm.cluster import private_cluster


@pytest.fixture(scope="package")
def shared_cluster():
    with private_cluster(accounting=False) as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """A cluster without sacct, whose queue is empty and whose partition is up."""
    shared_cluster.read_environment()
    yield shared_cluster
    shared_cluster.clear()
    shared_cluster.run("scontrol", "update", "PartitionName=gpu", "State=UP", "MaxTime=UNLIMITED")
