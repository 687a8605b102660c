import functools
import logging
import signal
from dataclasses import replace

import pytest
from helpers import CATCH, QUICK, RIG
from hypothesis import settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

import edgeq
from edgeq.storage.bundle import read_bundle, write_bundle

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would each command that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """pytest adds handlers to loggers that do not propagate, and torch then logs each trace."""
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session", autouse=True)
def shared_onnx_registry():
    """torch builds the same table of operators for each export, which takes a second."""
    with pytest.MonkeyPatch.context() as patch:
        cached = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        patch.setattr(ONNXRegistry, "from_torchlib", cached)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_graph_cache(tmp_path_factory, worker_id):
    """All workers and their subprocesses trace each graph once, and not into the user's cache."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory if worker_id == "master" else directory.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        yield


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def catch_run(tmp_path_factory):
    return edgeq.train(
        CATCH, steps="6k", out=tmp_path_factory.mktemp("run") / "catch", **QUICK
    ).path


@pytest.fixture(scope="session")
def catch_export(catch_run):
    out = catch_run.with_suffix(".edgeq")
    return edgeq.export(catch_run, int8=True, env=CATCH, episodes=100, out=out)


@pytest.fixture(scope="session")
def catch_bundle(catch_export):
    return catch_export.path


@pytest.fixture(scope="session")
def rig_bundle(catch_bundle):
    """The same policy, with the pretend robot's names for its actions."""
    bundle, path = read_bundle(catch_bundle), catch_bundle.with_name("rig.edgeq")
    task = replace(bundle.task, env=RIG, actions=("HOLD", "LEFT", "RIGHT"))
    write_bundle(replace(bundle, task=task), path)
    return path
