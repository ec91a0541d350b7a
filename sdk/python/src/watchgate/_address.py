"""Gateway addresses, as people type them."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import quote

from ._errors import Error

_DEFAULT_PORT = 7443
_TCP = re.compile(
    r"(?P<scheme>https?://|dns:///)?(?P<host>\[[0-9a-f:.]+\]|[\w.-]*)(?::(?P<port>\d{1,5}))?/*",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class Address:
    text: str
    """As messages show it."""
    target: str
    """As gRPC takes it."""
    tls: bool
    local: bool
    """Loopback or a Unix socket."""


def parse_addresses(text: str, tls: bool) -> list[Address]:
    """`tls` decides for the TCP addresses that have no scheme to say."""
    words = [word.strip() for word in text.split(",") if word.strip()]
    return [_parse(word, tls) for word in words or [text]]


def _parse(text: str, tls: bool) -> Address:
    if text.startswith("unix:"):
        if path := text.removeprefix("unix:").removeprefix("//"):
            return Address(f"unix:{path}", f"unix:{quote(path)}", tls=False, local=True)
    elif (found := _TCP.fullmatch(text)) and (found["host"] or found["port"]):
        host, port = found["host"] or "localhost", int(found["port"] or _DEFAULT_PORT)
        tls = {"https://": True, "http://": False}.get((found["scheme"] or "").lower(), tls)
        if 0 < port < 1 << 16:
            return Address(f"{host}:{port}", f"dns:///{host}:{port}", tls, _is_loopback(host))
    raise Error("INVALID_CONFIG", f"{text!r} is not a gateway address: use HOST:PORT or unix:PATH")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
