"""Access control: API key authentication, and validation of the Origin and Host headers."""

import secrets
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from fastapi import Request

from quantlane.server.errors import APIError


class AccessRules:
    def __init__(self, api_key: str | None, allowed_origins: Iterable[str]) -> None:
        if api_key is not None and not (api_key.strip() and api_key.isascii()):
            problem = "non-ASCII characters" if api_key.strip() else "a blank string"
            raise ValueError(f"api_key must be a non-empty ASCII string, got {problem}")
        self._api_key = None if api_key is None else api_key.strip().encode()
        if isinstance(allowed_origins, str):
            allowed_origins = [allowed_origins]
        self.allowed_origins = list(map(_normalize_origin, allowed_origins))
        self._allowed_hosts = {
            socket.gethostname().lower(),
            *(urlsplit(origin).hostname for origin in self.allowed_origins),
        }

    def validate_origin(self, request: Request) -> None:
        """Raise a 403 error for a browser request from an origin that is not allowed.

        A DNS rebinding attack makes a request appear same-origin, so a server on a loopback address
        also validates the `Host` header.
        """
        if "*" in self.allowed_origins:
            return
        origin = request.headers.get("origin")
        host = request.headers.get("host", "localhost")
        is_trusted_host = self._is_trusted_host(host)
        is_same_origin = origin == f"{request.scope['scheme']}://{host}" and is_trusted_host
        if origin is not None and origin not in self.allowed_origins and not is_same_origin:
            raise APIError(403, f"origin {origin} is not allowed: see --allow-origin")
        server_address = (request.scope.get("server") or [""])[0]
        if is_loopback(server_address) and not is_trusted_host:
            raise APIError(403, f"host {host} is not allowed: see --allow-origin")

    def validate_api_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        if not any(secrets.compare_digest(key, self._api_key) for key in get_api_keys(request)):
            message = "the API key is missing or invalid: send 'Authorization: Bearer KEY'"
            raise APIError(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})

    def _is_trusted_host(self, host: str) -> bool:
        """Return whether `host` is allowed, or is immune to DNS rebinding.

        IP addresses and reserved names such as host.docker.internal cannot be registered in DNS.
        """
        hostname = (host if host.endswith("]") else host.rsplit(":", 1)[0]).strip("[]").lower()
        is_reserved = f".{hostname}".endswith((".localhost", ".internal"))
        return (
            is_reserved
            or hostname in self._allowed_hosts
            or _parse_ip_address(hostname) is not None
        )


def get_api_keys(request: Request) -> set[bytes]:
    """Return the non-empty keys in the `Authorization` and `x-api-key` headers."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    keys = request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""
    return {key.strip().encode() for key in keys} - {b""}


def is_loopback(host: str) -> bool:
    address = _parse_ip_address(host.removeprefix("::ffff:"))
    return address is not None and address.is_loopback


def _parse_ip_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _normalize_origin(origin: str) -> str:
    """Return `origin` as browsers send it: lowercase, with no default port or trailing slash."""
    parsed_url = urlsplit(origin.lower())
    is_valid_url = parsed_url.scheme and parsed_url.netloc and parsed_url.path in ("", "/")
    if origin != "*" and not is_valid_url:
        raise ValueError(
            f"invalid origin {origin!r}, expected * or a URL like https://example.org:8443"
        )
    default_port_suffix = {"http": ":80", "https": ":443"}.get(parsed_url.scheme, "")
    return origin.lower().removesuffix("/").removesuffix(default_port_suffix)
