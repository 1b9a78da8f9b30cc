"""Host memory within a container's limit, and the test for out-of-memory errors."""

import psutil
import pytest
import torch

from msprobe_lite.util.memory import OutOfMemory, available_memory, is_out_of_memory, total_memory


@pytest.mark.parametrize(
    "files", [("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes")]
)
def test_a_container_limit_lowers_the_memory(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, nbytes in zip(files, (5000, 3000), strict=True):
        (tmp_path / name).write_text(f"{nbytes}\n")
    assert (total_memory(tmp_path), available_memory(tmp_path)) == (5000, 2000)


def test_a_container_without_a_limit_has_the_memory_of_its_host(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "memory.current").write_text("3000\n")
    assert total_memory(tmp_path) == psutil.virtual_memory().total


def test_only_a_failed_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 60, dtype=torch.uint8)
    on_device = RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB")
    assert all(map(is_out_of_memory, [refused.value, on_device, MemoryError(), OutOfMemory()]))
    assert not is_out_of_memory(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))
