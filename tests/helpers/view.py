"""Serves a folder as `msprobe-lite view` does, in this process or in its own."""

import contextlib
import http.client
import json
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from urllib.parse import urlencode, urlsplit

from msprobe_lite.view.folder import Folder
from msprobe_lite.view.server import ViewServer


class Client:
    """Sends requests as they are given, so that nothing tidies a bad path on its way."""

    def __init__(self, url):
        self.url, self.port, self.token = url, urlsplit(url).port, url.rpartition("=")[2]

    def send(self, target, method="GET", headers=()):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, target, headers=dict(headers))
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    def get(self, route, **parameters):
        return self.send(f"{route}?{urlencode({'token': self.token} | parameters)}")[:2]

    def json(self, route, **parameters):
        status, body = self.get(route, **parameters)
        assert status == 200, body
        return json.loads(body)


@contextlib.contextmanager
def served(folder):
    with ViewServer(Folder(folder), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield Client(server.url)
        finally:
            server.shutdown()


@contextlib.contextmanager
def view_command(*arguments, cwd=None):
    """Yield a client, with what the command has printed as `output`, and its `process`."""
    command = [sys.executable, "-m", "msprobe_lite", "view", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd) as process:
        try:
            output = "".join(process.stdout.readline() for _ in range(4))
            client = Client(re.search(r"http://\S+", output)[0])
            client.output, client.process = output, process
            yield client
        finally:
            process.send_signal(signal.SIGTERM)


@contextlib.contextmanager
def tunnel(port):
    """Yield another local port, whose connections are passed on to `port` as `ssh -L` does it."""

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                other = {self.request: far, far: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
