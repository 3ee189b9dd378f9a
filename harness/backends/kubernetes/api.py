"""The API server, through the official client, with plain dictionaries for objects."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config
from kubernetes.stream import ws_client
from websocket import WebSocket, WebSocketException, setdefaulttimeout

from harness.config.clusters import Kubernetes
from harness.util.errors import ConfigError, InfrastructureError

Object = dict[str, Any]

_ANSWER_SECONDS = 5
# To connect, and to read.
_TIMEOUTS = (_ANSWER_SECONDS, 2 * _ANSWER_SECONDS)
_MAX_CONNECTIONS = 64
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# In a token's last five minutes, the client runs the credential plugin whenever we ask it for one.
_TOKEN_SECONDS = 60


class Unreachable(InfrastructureError):
    """The API server gave no answer, or one that says to try again."""


class Refusal(InfrastructureError):
    """The API server rejected a call. `status` is the HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes says: {message}")
        self.status = status


class Api:
    """The backend makes one on first use, and its threads share it until the process ends.

    Making one loads the credentials. A call is retried here only with a new token. Any other retry
    is up to the caller.
    """

    def __init__(self, settings: Kubernetes, environ: Mapping[str, str]) -> None:
        configuration = client.Configuration()
        default_namespace = _load_credentials(configuration, settings.context, environ)
        configuration.retries = False
        configuration.connection_pool_maxsize = _MAX_CONNECTIONS
        self.namespace = settings.namespace or default_namespace
        self.server = str(configuration.host)
        self._client = client.ApiClient(configuration)
        # When a call last went unanswered, on the monotonic clock.
        self.last_failure = 0.0
        self._token_lock = threading.Lock()
        self._token_headers: dict[str, str] = {}
        self._token_kept_until = 0.0
        # The client has no other way to limit the time that a connection takes.
        setdefaulttimeout(_ANSWER_SECONDS)

    def path(self, kind: str, *names: str) -> str:
        group = "/apis/batch/v1" if kind == "jobs" else "/api/v1"
        return "/".join([group, "namespaces", self.namespace, kind, *names])

    def list(self, kind: str, **selectors: str) -> list[Object]:
        return list(self.call("GET", self.path(kind), None, **selectors)["items"])

    def call(self, method: str, path: str, body: Object | None = None, **query: object) -> Object:
        try:
            return self._call(method, path, body, query)
        except Refusal as refusal:
            if refusal.status != HTTPStatus.UNAUTHORIZED:
                raise
        self._token_kept_until = 0
        return self._call(method, path, body, query)

    def _call(self, method: str, path: str, body: Object | None, query: Object) -> Object:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            url, headers = self._url_and_headers(method, path, tuple(query.items()), content_type)
            response = self._client.call_api(method, url, headers, body, _request_timeout=_TIMEOUTS)
            text = response.read().decode(errors="replace")
        except (urllib3.exceptions.HTTPError, client.ApiException, OSError) as error:
            reason = getattr(error, "reason", None) or error
            raise self._unreachable(str(reason)) from error
        answer: Object = {"message": text.strip()}
        with contextlib.suppress(ValueError):
            answer = json.loads(text)
        if response.status >= 500 or response.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise self._unreachable(answer["message"])
        if response.status >= 300:
            raise Refusal(response.status, answer["message"])
        return answer

    @contextlib.contextmanager
    def executing(self, pod: str, container: str, argv: Sequence[str]) -> Iterator[WebSocket]:
        """Yield a connection to a command in a pod. A frame's first byte numbers its stream."""
        query: list[tuple[str, object]] = [("command", word) for word in argv]
        query.append(("container", container))
        query += [("stdin", "true"), ("stdout", "true"), ("stderr", "true")]
        url, headers = self._url_and_headers("GET", self.path("pods", pod, "exec"), query, "")
        lowered = {name.lower(): value for name, value in headers.items()}
        try:
            connection = ws_client.create_websocket(
                self._client.configuration, ws_client.get_websocket_url(url), lowered
            )
            connection.settimeout(_ANSWER_SECONDS)
            try:
                yield connection
            finally:
                connection.shutdown()
        except WebSocketException as error:
            # websocket-client appends the response's headers and body after this separator.
            message = str(error).partition(" -+-+- ")[0]
            body = getattr(error, "resp_body", None) or b""
            with contextlib.suppress(ValueError, KeyError):
                message = json.loads(body)["message"]
            status = getattr(error, "status_code", 0)
            if status == HTTPStatus.UNAUTHORIZED:
                self._token_kept_until = 0
            if status == HTTPStatus.FORBIDDEN:
                raise Refusal(status, message) from error
            raise ConnectionError(message) from error

    def _url_and_headers(
        self, method: str, path: str, query: Sequence[object], content_type: str
    ) -> tuple[str, dict[str, str]]:
        headers = {"Accept": "application/json", "Content-Type": content_type}
        _, url, headers, _, _ = self._client.param_serialize(
            method, path, query_params=list(query), header_params=headers | self._authorization()
        )
        return url, headers

    def _authorization(self) -> dict[str, str]:
        with self._token_lock:
            if time.monotonic() > self._token_kept_until:
                schemes = self._client.configuration.auth_settings().values()
                self._token_headers = {scheme["key"]: scheme["value"] for scheme in schemes}
                self._token_kept_until = time.monotonic() + _TOKEN_SECONDS
            return self._token_headers

    def _unreachable(self, reason: str) -> Unreachable:
        self.last_failure = time.monotonic()
        return Unreachable(f"Cannot reach the API server at {self.server}: {reason}")


def _load_credentials(configuration: Any, context: str | None, environ: Mapping[str, str]) -> str:
    """Load the kubeconfig, or in a pod without one the service account. Return its namespace."""
    files = environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    is_in_a_pod = "KUBERNETES_SERVICE_HOST" in environ
    has_kubeconfig = "KUBECONFIG" in environ or os.path.exists(files)
    try:
        if is_in_a_pod and not has_kubeconfig:
            config.load_incluster_config(configuration)
            return _POD_NAMESPACE.read_text().strip()
        merged = config.kube_config.KubeConfigMerger(files).config
        if merged is None:
            raise config.ConfigException("there is no such file")
        loader = config.kube_config.KubeConfigLoader(merged, context, config_base_path=None)
        loader.load_and_set(configuration)
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(
            f"{files}: no access to a cluster ({reason}). Set "
            "KUBECONFIG to a file with which kubectl works."
        ) from error
    return str(loader.current_context["context"].get("namespace") or "default")
