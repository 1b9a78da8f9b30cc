"""Checkpoints of watched modules: new ones do not need this package, and old ones still load."""

import copy
import io
import pickletools
import zipfile

import pytest
import torch
from helpers.files import DATA
from torch import nn

import msprobe_lite as msprobe

pytestmark = pytest.mark.all_torch_versions


def change_input(_module, args):
    return (args[0].square() + 1,)


def saved(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return file


def names_in(checkpoint_file):
    """Return the text of every name and string in a checkpoint's pickle."""
    with zipfile.ZipFile(checkpoint_file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        return " ".join(value for _, value, _ in pickletools.genops(archive.read(name)) if isinstance(value, str))


@pytest.mark.parametrize("copies", [0, 1, 2])
def test_a_saved_module_holds_nothing_of_ours_and_keeps_the_users_hooks(copies):
    norm = nn.LayerNorm(32)
    handle = norm.register_forward_pre_hook(change_input)
    for _ in range(2):
        msprobe.watch(norm, reference=lambda module, x: nn.LayerNorm.forward(module, x))
    duplicate = norm
    for _ in range(copies):
        duplicate = copy.deepcopy(duplicate)
    assert "msprobe" not in names_in(saved(duplicate))
    loaded, x = torch.load(saved(duplicate), weights_only=False), torch.randn(32)
    assert torch.equal(loaded(x), norm(x))
    assert [*loaded._forward_pre_hooks.values()] == [change_input]
    assert not (loaded._forward_hooks or loaded._forward_pre_hooks_with_kwargs or loaded._forward_hooks_with_kwargs)
    handle.remove()
    assert not torch.equal(loaded(x), norm(x))


def test_a_checkpoint_that_names_the_hooks_of_an_earlier_release_loads():
    path = DATA / "checkpoints" / "watched_module.pt"
    assert "msprobe_lite.session.ports _ModuleHooks" in names_in(path)
    model = torch.load(path, weights_only=False)
    for each in (model, copy.deepcopy(model), torch.load(saved(model), weights_only=False)):
        assert each(torch.tensor([1.0, -0.5])).tolist() == [0.5, 1.5]
