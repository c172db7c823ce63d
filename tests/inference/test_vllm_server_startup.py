import contextlib

import pytest

from orchestrator.config import SamplerConfig
from orchestrator.errors import FatalError, UsageError
from orchestrator.inference.vllm_server import VllmServer, assign_server_devices


def test_server_devices_index_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    assert assign_server_devices(SamplerConfig(), 0) == ["3"]
    assert assign_server_devices(SamplerConfig(devices=[1, 2, 3, 4], tensor_parallel=2), 0) == ["4,5", "6,7"]


def test_server_device_outside_the_visible_gpus_is_rejected(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    with pytest.raises(UsageError, match="no GPU 5"):
        assign_server_devices(SamplerConfig(devices=[5]), 0)


def test_startup_failure_quotes_the_server_log(tmp_path):
    (tmp_path / "private").mkdir()
    server = VllmServer("no-such-python", [], "", tmp_path / "private/socket", tmp_path / "log")
    with contextlib.closing(server), pytest.raises(FatalError, match=r"did not start: .*no-such-python"):
        server.wait_until_ready(30)
