"""Keeps web pages away from a server that has no API key.

A browser lets any page send requests to 127.0.0.1. Such a request has the page's site in its Origin header. If the site
has pointed its own name at 127.0.0.1 (DNS rebinding), the request has that name in its Host header.
"""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..openai.errors import ApiError
from .errors import error_response, note_error


class RefuseOtherSites:
    """Middleware that answers a foreign Host or Origin with a 403. An API key lifts both checks.

    Host is checked only on connections over loopback, because on a network the server may go by any name. Once the
    operator has named hosts, it is checked on every connection, with or without a key.
    """

    def __init__(
        self, app: ASGIApp, has_key: bool, listens_on: str, hosts: Sequence[str], origins: Sequence[str]
    ) -> None:
        self.app, self._has_key, self._origins = app, has_key, set(origins)
        self._named_hosts = {host_name(host) for host in hosts}
        self._own_names = {"localhost", host_name(socket.gethostname()), host_name(listens_on)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope):
            note_error(refusal, scope)
            await error_response(refusal)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host"), headers.get("origin")
        local_address, _port = scope.get("server") or ("127.0.0.1", None)
        if host is not None and not self._allows_host(host_name(host), local_address):
            message = "this server does not answer to the request's Host. Start it with --allowed-hosts and this name"
            return ApiError(403, f"{message}: {host_name(host)!r:.300}", code="host_not_allowed")
        if origin is not None and not self._allows_origin(origin, host):
            message = "this server refuses other sites' pages. Start it with --allowed-origins and this origin"
            return ApiError(403, f"{message}: {origin!r:.300}", code="origin_not_allowed")
        return None

    def _allows_host(self, name: str, local_address: str) -> bool:
        if not self._named_hosts and (self._has_key or not _is_loopback(local_address)):
            return True
        is_own = name in self._own_names or name == local_address or name.endswith(".localhost") or _is_loopback(name)
        return is_own or name in self._named_hosts or "*" in self._named_hosts

    def _allows_origin(self, origin: str, host: str | None) -> bool:
        if self._has_key or origin in self._origins or "*" in self._origins:
            return True
        # A proxy may replace the Host of a request from our own page, but it leaves the Origin.
        site = origin.partition("://")[2]
        return bool(site) and (site == host or host_name(site) in self._named_hosts - {"*"})


def host_name(authority: str) -> str:
    """Return the name or address in a Host header, in lower case and without its port. `[::1]:80` gives `::1`."""
    try:
        return (urlsplit(f"//{authority}").hostname or authority).removesuffix(".")
    except ValueError:
        return authority


def _is_loopback(name: str) -> bool:
    """Return whether `name` is an address that leads only to this machine. Connecting to 0.0.0.0 does too."""
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
