"""Tests which workers a server starts, on hosts of several sizes."""

import os
from collections import Counter

import pytest

from msprobe_lite.service.workers import devices


@pytest.mark.parametrize(
    ("requested", "gpus", "cores", "gib", "expected"),
    [
        ([], 0, 16, 128, {"cpu": 4}),
        ([], 1, 16, 128, {"cuda:0": 1, "cpu": 12}),
        ([], 2, 8, 128, {"cuda:0": 1, "cuda:1": 1, "cpu": 3}),
        ([], 1, 2, 128, {"cuda:0": 1, "cpu": 1}),
        ([], 1, 64, 16, {"cuda:0": 1, "cpu": 4}),
        (["cuda:1"], 2, 16, 128, {"cuda:1": 1}),
        (["cuda:1", "cpu"], 2, 8, 128, {"cuda:1": 1, "cpu": 4}),
        (["cuda:1", "cpu", "cpu"], 2, 16, 128, {"cuda:1": 1, "cpu": 2}),
    ],
)
def test_the_workers_fit_the_cores_and_the_memory(monkeypatch, requested, gpus, cores, gib, expected):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(devices, "total_memory", lambda: gib << 30)
    monkeypatch.setattr(devices, "_local_gpus", lambda: [f"cuda:{index}" for index in range(gpus)])
    assert Counter(devices.worker_devices(requested)) == expected
    assert int(os.environ["OMP_NUM_THREADS"]) * sum(expected.values()) <= cores
    if gpus and not requested:
        assert "cpu" not in devices.worker_devices([], needs_gpu_peer=True)


@pytest.mark.e2e
def test_the_gpus_are_counted_in_another_process(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("print('a banner')\nclass cuda:\n    device_count = lambda: 2\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(devices, "_GPU_DRIVER_FILES", [tmp_path])
    assert devices.worker_devices([])[:3] == ["cuda:0", "cuda:1", "cpu"]
