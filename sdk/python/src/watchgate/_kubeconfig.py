"""A kubeconfig's credentials, which the official Kubernetes client loads and renews."""

import importlib.util
import os
import threading
from pathlib import Path
from typing import Any, Literal

from ._errors import Error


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
        from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

        if not (config := KubeConfigMerger(self._paths).config):
            raise self._error("it is missing or empty")
        loader = KubeConfigLoader(config, self._context, config_base_path=None)
        name = loader.current_context["context"].get("user")
        if name and "as" in config["users"].get_with_name(name)["user"]:
            raise self._error("it impersonates a user, which a gateway does not support")
        loaded = Configuration()
        loader.load_and_set(loaded)
        return loaded

    def _error(self, cause: str) -> Error:
        return Error("INVALID_CONFIG", f"cannot use the kubeconfig {self._paths}: {cause}")
