"""How often the client runs a credential plugin, against a stand-in for the API server."""

import json
import threading
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

pytest.importorskip("kubernetes", reason="`make install EXTRA=kubernetes` adds the client")

from harness.backends.kubernetes.api import Api, Refusal
from harness.config.clusters import Kubernetes

VERSION = "client.authentication.k8s.io/v1"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == f"Bearer {self.server.token}"
        self.send_response(200 if is_known else 401)
        self.end_headers()
        self.wfile.write(b'{"message": "answered"}')


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_token_near_its_end_is_kept_until_it_is_refused(server, tmp_path):
    def issue(token):
        server.token = token
        soon = datetime.now(timezone.utc) + timedelta(minutes=4)
        status = {"token": token, "expirationTimestamp": soon.strftime("%Y-%m-%dT%H:%M:%SZ")}
        credential = {"apiVersion": VERSION, "kind": "ExecCredential", "status": status}
        (tmp_path / "credential").write_text(json.dumps(credential))

    plugin = {"apiVersion": VERSION, "command": "sh", "args": ["-c", "echo >>runs; cat credential"]}
    address = f"http://127.0.0.1:{server.server_port}"
    kubeconfig = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": address}}],
        "users": [{"name": "a", "user": {"exec": plugin}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    issue("first")
    api = Api(Kubernetes(), {"KUBECONFIG": str(tmp_path / "kubeconfig")})
    for _ in range(13):
        api.call("GET", "/version")
    assert (tmp_path / "runs").read_text().count("\n") == 2
    issue("second")
    assert api.call("GET", "/version") == {"message": "answered"}
    server.token = "revoked"
    with pytest.raises(Refusal):
        api.call("GET", "/version")
