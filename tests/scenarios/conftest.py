import pytest
from harness import CACHE, Host
from network import Network


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.kill_all()


@pytest.fixture
def network(host):
    network = Network(host)
    yield network
    network.close()


@pytest.fixture(params=["torch13", "torch12"])
def torch_python(request):
    return CACHE / request.param / "bin/python"
