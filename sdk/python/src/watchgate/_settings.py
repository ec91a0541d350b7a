"""Where a client connects, and with what credentials."""

import asyncio
import os
import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias, TypedDict

import grpc

from ._address import parse_addresses
from ._errors import Error
from ._kubeconfig import Kubeconfig

SERVICE_ACCOUNT_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
"""The `token_file` of a Pod's own service account."""

File: TypeAlias = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords of a client, described on `AsyncClient`."""

    ca_file: File | None
    cert_file: File | None
    key_file: File | None
    token: str | None
    token_file: File | None
    allow_plaintext_token: bool
    kubeconfig: File | Literal[True] | None
    context: str | None


class Settings:
    """Checked when made. Files are read again for each use, as they may have been rotated."""

    def __init__(
        self,
        server: str | None,
        *,
        ca_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        token: str | None = None,
        token_file: File | None = None,
        allow_plaintext_token: bool = False,
        kubeconfig: File | Literal[True] | None = None,
        context: str | None = None,
    ) -> None:
        if server is None and not (server := os.environ.get("WATCHGATE_SERVER")):
            raise _invalid("no gateway address: pass one, or set WATCHGATE_SERVER")
        if (cert_file is None) != (key_file is None):
            raise _invalid("give both cert_file and key_file, or neither")
        if token is not None and token_file is not None:
            raise _invalid("give token or token_file, not both")
        self._kubeconfig = None
        if kubeconfig is not None:
            if (token, token_file, cert_file) != (None, None, None):
                raise _invalid("give kubeconfig or a token or certificate, not both")
            self._kubeconfig = Kubeconfig(kubeconfig, context)
            token, cert_file, key_file = self._kubeconfig.credentials()
        elif context is not None:
            raise _invalid("context needs a kubeconfig")
        self.addresses = parse_addresses(server, tls=(ca_file, cert_file) != (None, None))
        self._tls_files = [_path(file) for file in (ca_file, cert_file, key_file)]
        self._credentials = _load_tls(*self._tls_files)
        self._token_file = _path(token_file)
        self._token = None if token is None else _checked(token, "token")
        if self._token_file:
            self._token = _load_token(self._token_file)
        exposed = [a.text for a in self.addresses if not a.tls and not a.local]
        self._exposed = [] if allow_plaintext_token else exposed
        self._check_exposure(self._token)

    def _check_exposure(self, token: str | None) -> None:
        if token and self._exposed:
            mend = "use TLS, or pass allow_plaintext_token=True"
            raise _invalid(f"the token would go to {self._exposed[0]} in plaintext: {mend}")

    async def refresh(self) -> None:
        """Renews a kubeconfig's credentials if they are due, which may run its plugin."""
        if self._kubeconfig:
            try:
                token, cert, key = await asyncio.to_thread(self._kubeconfig.credentials)
                self._check_exposure(token)
                self._token = token and _checked(token, "the kubeconfig's token")
            except Error as error:
                raise Error("DISCONNECTED", error.message) from None
            self._tls_files[1:] = _path(cert), _path(key)

    def expire(self) -> None:
        """The gateway has refused the credentials."""
        if self._kubeconfig:
            self._kubeconfig.expire()

    # A file may be caught halfway through its rotation, so the last good content stands in.

    def tls_credentials(self) -> grpc.ChannelCredentials:
        with suppress(Error):
            self._credentials = _load_tls(*self._tls_files)
        return self._credentials

    def metadata(self) -> tuple[tuple[str, str], ...]:
        if self._token_file:
            with suppress(Error):
                self._token = _load_token(self._token_file)
        return (("authorization", f"Bearer {self._token}"),) if self._token else ()


def _invalid(message: str) -> Error:
    return Error("INVALID_CONFIG", message)


def _path(file: File | None) -> Path | None:
    return None if file is None else Path(file).expanduser().absolute()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _invalid(f"cannot read {path}: {error.strerror}") from None


def _checked(token: str, source: str) -> str:
    token = token.removeprefix("\ufeff").strip().removeprefix("Bearer ")
    if not re.fullmatch(r"[!-~]+", token):
        raise _invalid(f"{source} must be one word of printable ASCII")
    return token


def _load_token(path: Path) -> str:
    return _checked(_read(path).decode(errors="replace"), f"the token in {path}")


def _load_tls(ca: Path | None, cert: Path | None, key: Path | None) -> grpc.ChannelCredentials:
    roots, private_key, chain = (_read(path) if path else None for path in (ca, key, cert))
    # gRPC would report a bad file only later, as a failure to connect.
    checker = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca:
            checker.load_verify_locations(ca)
    except OSError:
        raise _invalid(f"{ca} holds no PEM certificate") from None
    try:
        if cert:
            checker.load_cert_chain(cert, key, password="")
    except OSError:
        raise _invalid(f"{cert} and {key} are not a PEM certificate and its key") from None
    return grpc.ssl_channel_credentials(roots, private_key, chain)
