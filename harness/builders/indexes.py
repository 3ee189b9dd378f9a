"""The host's proxy, package index and CA settings, which builds need."""

import configparser
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY", "NO_PROXY")
_CA_BUNDLES = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_INDEX_SETTING = re.compile(
    r"PIP_(INDEX_URL|EXTRA_INDEX_URL|TRUSTED_HOST)"
    r"|UV_(INDEX\w*|DEFAULT_INDEX|EXTRA_INDEX_URL|INSECURE_HOST|PYTHON_INSTALL_MIRROR|HTTP_\w+)"
)


def proxy_variables(environ: Mapping[str, str]) -> list[str]:
    return sorted(name for name in environ if name.upper() in _PROXIES)


def ca_bundle(environ: Mapping[str, str]) -> Path | None:
    named = [*(environ.get(name) for name in _CA_BUNDLES), _pip_config(environ).get("cert")]
    return next((Path(path) for path in named if path and Path(path).is_file()), None)


def index_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Name the host's index for both pip and uv, since neither reads the other's settings."""
    settings = {name: value for name, value in environ.items() if _INDEX_SETTING.fullmatch(name)}
    uv_index = settings.get("UV_DEFAULT_INDEX") or settings.get("UV_INDEX_URL")
    pip_index = settings.get("PIP_INDEX_URL") or _pip_config(environ).get("index-url")
    if index := pip_index or uv_index:
        settings["PIP_INDEX_URL"] = index
        if not uv_index:
            settings["UV_DEFAULT_INDEX"] = index
    return settings


def _pip_config(environ: Mapping[str, str]) -> Mapping[str, str]:
    home = Path(environ.get("HOME", "/"))
    user_folder = Path(environ.get("XDG_CONFIG_HOME") or home / ".config")
    files = [Path("/etc/pip.conf"), home / ".pip/pip.conf", user_folder / "pip/pip.conf"]
    parser = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error, UnicodeError):
        parser.read([*map(str, files), environ.get("PIP_CONFIG_FILE", "")])
    return parser["global"] if parser.has_section("global") else {}
