"""`replace` gives a run the values of its references, and every report says so."""

import json
from pathlib import Path

import pytest
import torch
from helpers import processes
from helpers.calls import capturing
from helpers.models import wrong_kernel
from helpers.user_references import forget_references  # noqa: F401
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.capture.sources.replacement import ReplacementSource


def softmax_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 8), nn.Softmax(-1))


def train(model, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.linspace(-3, 3, 32).view(4, 8))[:, 0].sum().backward()
        optimizer.step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def replaced(model, patterns):
    """Return the weights after training with `replace`, and the source."""
    source = ReplacementSource(tuple(patterns.split(",")))
    with capturing(model, sample_all=False, sources=[source], overhead=1e-9) as calls:
        weights = train(model)
    return weights, source, [call.verdict for call in calls if call.verdict]


@pytest.mark.parametrize("kernel", ["_softmax", "_softmax_backward_data", "addmm", "mm"])
def test_the_reference_of_an_operator_gives_the_right_weights_in_every_step(kernel):
    right = train(softmax_model())
    with wrong_kernel(kernel):
        assert not torch.allclose(train(softmax_model()), right, atol=1e-4)
        weights, source, rows = replaced(softmax_model(), pattern := "_softmax" if "soft" in kernel else "addmm")
    torch.testing.assert_close(weights, right)
    assert source.patterns() == {pattern: None} and f"aten.{kernel}.default" in {each.op for each in rows}
    assert not torch._C._len_torch_dispatch_stack()


def test_a_module_is_replaced_in_both_passes_and_its_neighbour_is_not():
    right = train(softmax_model())
    with wrong_kernel("_softmax_backward_data"):
        assert not torch.allclose(replaced(softmax_model(), "1")[0], right, atol=1e-4)
        torch.testing.assert_close(replaced(softmax_model(), "1,3")[0], right)


def test_an_operator_of_a_library_runs_by_its_bench_and_one_without_is_reported():
    def define(name):
        library.define(f"{name}(Tensor(a!) x, float factor) -> Tensor")
        library.impl(name, lambda x, factor: torch.from_numpy(x.numpy() * 0), "CPU")
        return getattr(torch.ops.replacement_tests, name)

    class Model(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                outputs.append([known(written := torch.ones(2), 3.0), written, torch.rand_like(written)])
            return super().forward(x)

    library, outputs = torch.library.Library("replacement_tests", "FRAGMENT"), []
    known = define("scale")
    msprobe.bench("replacement_tests::scale", writes="x")(lambda x, factor: x.mul_(factor) + 1)
    _, _, rows = replaced(Model(8, 8), "scale,rand_like")
    assert [each.tolist() for each in outputs[-1][:2]] == [[4, 4], [3, 3]]
    assert "it is not replaced: it draws random numbers" in {each.message for each in rows}


def test_a_watched_function_and_a_watched_module_run_by_their_references():
    class Wrong(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Function(nn.Module):
        forward = staticmethod(msprobe.watch(lambda x: x.sigmoid(), lambda x: x.softmax(-1), name="port"))

    model, right = softmax_model(), train(softmax_model())
    model[0].__class__, model[1] = Wrong, Function()
    msprobe.watch(model[0], nn.Linear(8, 8))
    torch.testing.assert_close(replaced(model, "Watch.*")[0], right)


@pytest.mark.e2e
def test_every_report_says_that_it_is_on_and_a_pattern_without_a_match_is_a_gap(tmp_path, capsys):
    with (
        wrong_kernel("_softmax"),
        msprobe.attach(model := softmax_model(), out=tmp_path, replace="_softmax,sofmax") as session,
    ):
        train(model)
    (gap,) = session.summary.open_gaps
    assert not session.summary.errors and "the replace pattern 'sofmax' matches no" in gap.description
    reports = [
        processes.run("msprobe-lite", "report", tmp_path, "--format", each).stdout for each in ("markdown", "json")
    ]
    pages = [each.read_text("utf-8") for each in tmp_path.glob("*.html")]
    assert all("replace is on for" in each for each in (capsys.readouterr().err, reports[0], *pages))
    assert json.loads(reports[1])["findings"][0]["message"].startswith("it is replaced by its reference")
    assert "it is replaced by its reference" in Path(session.summary.files[0]).read_text("utf-8")
