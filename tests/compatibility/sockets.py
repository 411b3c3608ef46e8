"""Both ends of the socket protocol, written without the package's own client and server."""

import contextlib
import json
import socket
import socketserver
import threading
import time

from tests.compatibility.shop import SETTINGS

SELECT_DELAYED = json.dumps(["delayed", "", "", ""])


def configure_project(project):
    """Use settings for which the name of the socket directory is the same on every machine."""
    project.configure(**SETTINGS | {"ORDOQ_STORE": False, "BASE_DIR": str(project.directory)})


def exchange_messages(project):
    """Send a process one request of each kind. Return its directory's key and the messages."""
    configure_project(project)
    project.start_script(
        "from tests.compatibility.shop import scenarios; scenarios.serve_socket_requests()"
    )
    project.wait_for_text("ready ")
    _, job_id, result_id = project.execution_log[-1].split()
    (path,) = project.directory.glob(f"ordoq-*/{job_id.rsplit('-', 2)[0]}")
    requests = [
        *[("status", None), ("look", None), ("unsaved", SELECT_DELAYED)],
        *[("lookup", job_id), ("result", result_id)],
        *[("pause", "reports"), ("resume", "reports")],
        *[("close-gate", "maintenance"), ("open-gate", None)],
        *[("lock", "delayed"), ("unlock", "delayed"), ("lock", "running")],
        *[("cancel", job_id), ("cancel", "unknown")],
    ]
    exchanges = [
        {"operation": operation, "target": target, "reply": send_request(path, operation, target)}
        for operation, target in requests
    ]
    return {"project_key": path.parent.name.rpartition("-")[2], "exchanges": exchanges}


def send_request(path, operation, target):
    request = {"operation": operation, "target": target, "expires": time.time() + 60}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        connection.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(connection.makefile().readline())


@contextlib.contextmanager
def replay_messages(path, exchanges):
    """Answer the recorded requests on the socket `path`. Yield the list of those received."""
    replies = {(item["operation"], item["target"]): item["reply"] for item in exchanges}
    received = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if line := self.rfile.readline():  # A liveness probe sends nothing.
                request = json.loads(line)
                received.append(request)
                reply = replies[request["operation"], request["target"]]
                self.wfile.write(json.dumps(reply).encode() + b"\n")

    path.parent.mkdir(0o700)
    with socketserver.UnixStreamServer(str(path), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield received
        finally:
            server.shutdown()
