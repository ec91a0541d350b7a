"""A kubeconfig's credentials, which the official Kubernetes client loads and renews."""

import importlib.util
import os
import threading
from pathlib import Path
from typing import Any, Literal

from ._errors import Error

_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def require_kubernetes(feature: str) -> None:
    if not importlib.util.find_spec("kubernetes"):
        raise Error("INVALID_CONFIG", f"{feature} needs the extra watchgate[kubernetes]")


class Kubeconfig:
    def __init__(self, path: str | os.PathLike[str] | Literal[True], context: str | None) -> None:
        require_kubernetes("kubeconfig")
        paths = (
            os.environ.get("KUBECONFIG") or "~/.kube/config" if path is True else os.fspath(path)
        )
        absolute = (Path(one).expanduser().absolute() for one in paths.split(os.pathsep) if one)
        self._paths, self._context = os.pathsep.join(map(str, absolute)), context
        self._lock = threading.Lock()
        self._loaded: Any = None

    def credentials(self) -> tuple[str | None, str | None, str | None]:
        """The token, and the files of the certificate and its key. It may run a plugin."""
        with self._lock:
            try:
                loaded = self._loaded = self._loaded or self._load()
                header = loaded.auth_settings().get("BearerToken", {}).get("value") or ""
            except Error:
                raise
            except Exception as error:
                # Other messages, such as YAML's, may quote a token.
                known = type(error).__name__ == "ConfigException"
                raise self._error(str(error) if known else type(error).__name__) from None
        # A password is never sent.
        token = header.removeprefix("Bearer ") if header.startswith("Bearer ") else None
        if not (token or loaded.cert_file):
            self.expire()
            raise self._error("it gave neither a token nor a client certificate")
        return token, loaded.cert_file, loaded.key_file

    def expire(self) -> None:
        self._loaded = None

    def _load(self) -> Any:
        from kubernetes.client import Configuration
        from kubernetes.config.kube_config import KubeConfigLoader

        # The official client's own merging takes the last current context, where kubectl takes the
        # first, and it tells an empty field from a missing one. So it gets only the chosen entries.
        paths = [path for path in map(Path, self._paths.split(os.pathsep)) if path.is_file()]
        files = [_read(path) for path in paths]
        if not any(files):
            raise self._error("it is missing or empty")
        names = [self._context, *(file.get("current-context") for file in files)]
        if not (name := next(filter(None, names), None)):
            raise self._error("it has no current context")
        if not (context := _find(files, "context", name)):
            raise self._error(f"it has no context {name!r}")
        user = _by_precedence(_find(files, "user", context.get("user")))
        if "as" in user:
            raise self._error("it impersonates a user, which a gateway does not support")
        chosen = {
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [
                {"name": name, "cluster": _find(files, "cluster", context.get("cluster"))}
            ],
            "users": [{"name": name, "user": user}],
        }
        loaded = Configuration()
        KubeConfigLoader(chosen, name, config_base_path=str(Path.cwd())).load_and_set(loaded)
        return loaded

    def _error(self, cause: str) -> Error:
        return Error("INVALID_CONFIG", f"cannot use the kubeconfig {self._paths}: {cause}")


def _read(path: Path) -> dict[str, Any]:
    """One file, without its empty fields and with absolute paths."""
    import yaml  # type: ignore[import-untyped]

    def clean(value: Any) -> Any:
        if isinstance(value, list):
            return [clean(item) for item in value if item is not None]
        if not isinstance(value, dict):
            return value
        fields = {key: item for key, item in value.items() if item not in ("", None)}
        for key, item in fields.items():
            if key in _PATH_FIELDS or (key == "command" and "/" in item):
                fields[key] = str(path.parent / item)
            elif key == "env":
                fields[key] = [{**one, "value": one.get("value") or ""} for one in item]
            elif key != "extensions":
                fields[key] = clean(item)
        return fields

    return clean(yaml.safe_load(path.read_bytes())) or {}


def _find(files: list[dict[str, Any]], kind: str, name: str | None) -> dict[str, Any]:
    entries = (entry for file in files for entry in file.get(f"{kind}s", []))
    return next((entry.get(kind, {}) for entry in entries if entry.get("name") == name), {})


def _by_precedence(user: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what client-go would not use, and the official client would prefer."""
    unused = set[str]()
    if "tokenFile" in user and Path(user["tokenFile"]).exists():
        unused |= {"token"}
    if user.keys() & {"token", "tokenFile"}:
        unused |= {"auth-provider", "exec"}
    if user.keys() & {"client-certificate", "client-certificate-data"}:
        unused |= {"exec"}
    else:
        unused |= {"client-key", "client-key-data"}
    return {key: value for key, value in user.items() if key not in unused}
