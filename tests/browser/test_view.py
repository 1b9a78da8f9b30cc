"""`msprobe-lite view` in a browser: the list of runs, and a run that is followed while it goes on."""

import subprocess
import sys

import pytest
from helpers.browser import PHONE, accessibility_violations, scrolls_sideways
from helpers.results import MARKUP, make_result, write_run
from helpers.view import served, tunnel, view_command
from playwright.sync_api import expect

from msprobe_lite.records.result import Status
from msprobe_lite.report.html.saved import PageOverview, save_page

pytestmark = pytest.mark.e2e
SLOW = {"timeout": 120_000}
# It makes one step for each line of its input. The second has a wrong kernel.
JOB = """
import sys, torch, msprobe_lite
from msprobe_lite.testing import inject
from msprobe_lite.testing.stripes import StripeNet, batch

model = StripeNet().bfloat16()
def step():
    sys.stdin.readline()
    model(batch(16, torch.Generator().manual_seed(0))[0].bfloat16()).sum().backward()

with msprobe_lite.attach(model, out=sys.argv[1], run="the job", sample="all", include="hardswish*") as session:
    step()
    session.step()
    with inject("F01"):
        step()
    session.step()
    sys.stdin.readline()
"""


def test_a_real_job_is_followed_through_a_tunnel(tab, tmp_path):
    command = [sys.executable, "-c", JOB, tmp_path / "job"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as job,
        view_command(tmp_path, "--port", 0) as client,
        tunnel(client.port) as port,
    ):
        hosts = set()
        tab.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        tab.goto(f"http://localhost:{port}/?token={client.token}")
        expect(tab.get_by_text("There is no run here yet")).to_be_visible(**SLOW)

        print(file=job.stdin, flush=True)
        expect(tab.locator("tbody tr")).to_contain_text("running", **SLOW)
        tab.get_by_role("link", name="the job").click()
        expect(tab.locator("header")).to_contain_text("Live")
        tab.get_by_role("navigation", name="Views").get_by_text("Calls").click()
        tab.get_by_label("Search").fill("backward")
        expect(tab.locator("#found")).to_have_text("1 to 2 of 2", **SLOW)
        tab.evaluate("window.isSameDocument = true")

        print(file=job.stdin, flush=True)
        expect(tab.locator("h1")).to_contain_text("1 wrong operator", **SLOW)
        expect(tab.locator("#found")).to_have_text("1 to 4 of 4", **SLOW)
        expect(tab.get_by_label("Search")).to_be_focused()
        assert tab.evaluate("window.isSameDocument") and job.poll() is None

        job.stdin.close()
        assert job.wait(120) == 0
        expect(tab.locator("header")).not_to_contain_text("Live", **SLOW)
        tab.locator("#calls-table td a").first.click()
        tab.reload()
        expect(tab.locator(".command")).to_contain_text(f"msprobe-lite repro {tmp_path / 'job'}")

        client.process.terminate()
        expect(tab.get_by_role("alert").first).to_contain_text("the server does not answer", **SLOW)
        expect(tab.locator("h1")).to_contain_text("1 wrong operator")
        assert hosts == {f"localhost:{port}"}


def test_the_list_leads_to_each_page_and_names_stay_text(tab, tmp_path):
    folder = tmp_path / '<img src="x"> & #?'
    write_run(folder, make_result(status=Status.ERROR, module=MARKUP), name=MARKUP)
    write_run(tmp_path, make_result(), name="healthy")
    write_run(tmp_path, make_result(), make_result("fused", Status.SKIP), name="with a gap")
    (tmp_path / "msprobe_0.sqlite").write_text("damaged" * 20)
    data = {"cases": [], "gaps": [], "repro": [], "candidate": "cpu"}
    save_page(folder / "sweep_1.html", PageOverview("sweep", "clean", "clean: no wrong operator", MARKUP), data)
    with served(tmp_path) as client:
        tab.goto(f"{client.url}#sort=outcome")
        expect(tab.locator("tbody .badge")).to_have_text(["unreadable", "wrong", "incomplete", "clean"], **SLOW)
        assert not accessibility_violations(tab)
        tab.get_by_label("Search").fill("IMG aten.mm")
        expect(tab.locator("tbody tr")).to_have_count(1)
        expect(tab.locator("tbody tr")).to_contain_text(f"{folder.name}/msprobe_")
        tab.get_by_role("link", name="</script><img").click()
        expect(tab.locator("h1")).to_contain_text("1 wrong operator")
        expect(tab.locator("main")).to_contain_text('</script><img src="x">')
        assert not tab.query_selector("img")
        tab.go_back()
        expect(tab.locator("tbody tr")).to_have_count(1)
        tab.go_forward()

        tab.get_by_role("link", name="All runs").click()
        tab.set_viewport_size(PHONE)
        tab.get_by_role("button", name="Dark").click()
        tab.get_by_role("button", name="中文").click()
        expect(tab.locator("h1")).to_have_text("4 次运行")
        assert not accessibility_violations(tab) and not scrolls_sideways(tab) and not tab.query_selector("img")
        tab.get_by_role("link", name="对比、诊断与扫描").click()
        tab.get_by_role("link", name="sweep: </script><img").click()
        expect(tab.locator("h1")).to_contain_text("未发现有错的算子")
