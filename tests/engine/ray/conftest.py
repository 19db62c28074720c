import pytest

from testkit.clusters import Cluster


@pytest.fixture(autouse=True)
def nothing_left_behind():
    """Ray's own processes come and go. Each test's script looks for coexist's when it ends."""


@pytest.fixture(scope="module")
def two_nodes():
    with Cluster() as started:
        started.add_node("a")
        started.add_node("b")
        yield started


@pytest.fixture
def cluster(two_nodes):
    return two_nodes
