"""Where the server listens. This needs no torch, so a bad address is refused at once."""

import importlib.util
import ipaddress
import socket

from anytune.errors import InputError


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "llguidance"))):
        raise InputError("serve needs FastAPI, uvicorn and llguidance. Run: pip install 'anytune[serve]'")
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]):
        raise InputError("--api-key should be one word of ASCII characters.")
    if api_key is None and not is_loopback(host):
        raise InputError(f"--host '{host}' would let other machines use the model. Pass --api-key too.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"The server cannot listen there: {error}. Change --host or --port.") from error


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
