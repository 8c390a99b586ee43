import os
import sys
from pathlib import Path

import pytest
from harness import BUILD, CACHE, GPUTRACE, ROOT, Host
from network import Network
from stored_jobs import JobStore


@pytest.fixture
def host(tmp_path, request):
    host = Host(tmp_path)
    if folder := os.environ.get("TEST_STORE_JOBS"):
        local_folders = [tmp_path, ROOT, BUILD, CACHE, sys.base_prefix, Path.home()]
        host.store = JobStore(folder, request.node.nodeid, host, GPUTRACE, local_folders)
    yield host
    # This catches the tests that read a report only as text.
    if host.store and not host.store.kept and host.traces():
        host.store.keep_traces()
    host.kill_all()


@pytest.fixture
def network(host):
    network = Network(host)
    yield network
    network.close()


@pytest.fixture(params=["torch13", pytest.param("torch12", marks=pytest.mark.matrix)])
def torch_python(request):
    return CACHE / request.param / "bin/python"
