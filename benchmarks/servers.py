"""A real server with TLS, for one benchmark."""

import contextlib
import re
import subprocess
import sys
import tempfile
import threading


@contextlib.contextmanager
def serving(judge):
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--host",
            "127.0.0.1",
            "--port",
            "0",
            "--devices",
            judge,
            "--tls",
            f"{folder}/certs",
            "--out",
            folder,
        ]
        with subprocess.Popen(
            [sys.executable, "-m", "msprobe_lite.cli.server", *options], stdout=subprocess.PIPE
        ) as it:
            try:
                port = next(match[1] for line in it.stdout if (match := re.match(rb"listening on port (\d+)", line)))
                threading.Thread(target=it.stdout.read, daemon=True).start()
                yield {"server": f"127.0.0.1:{int(port)}", "tls": f"{folder}/certs"}
            finally:
                it.terminate()
                it.wait()
