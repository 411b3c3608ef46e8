"""Simulates two hosts with three gunicorn workers each on one machine."""

import http.client
import os
import random
import signal

from tests.support import TEST_TIMEOUT, wait_until
from tests.support.services import find_free_port, is_listening
from tests.support.store import SERVER


class Fleet:
    def __init__(self, project):
        self.project, self.random = project, random.Random(1)
        self.ports = [find_free_port(), find_free_port()]
        self.servers = [self._start_server(host) for host in (0, 1)]
        for port in self.ports:
            wait_until(lambda port=port: is_listening(port))
        wait_until(lambda: project.log.count("queue.started") >= 6)

    def _start_server(self, host):
        directory = self.project.directory / f"host{host}"
        directory.mkdir(exist_ok=True)
        command = f"{SERVER} -w 3 --env HOST_DIR={directory}".format(port=self.ports[host])
        return self.project.start(*command.split())

    def restart_random_server(self):
        host = self.random.randrange(2)
        if self.random.random() < 0.5:
            self.servers[host].terminate()
        else:
            os.killpg(self.servers[host].pid, signal.SIGKILL)
        self.servers[host].wait()
        self.servers[host] = self._start_server(host)

    def send_request(self, path):
        client = http.client.HTTPConnection(
            "127.0.0.1", random.choice(self.ports), timeout=TEST_TIMEOUT
        )
        try:
            client.request("GET", path)
            assert client.getresponse().status == 200
        finally:
            client.close()
