"""The connection between the leader and one follower. Orders go over it, and its end tells of a death at once."""

import hmac
import ipaddress
import pickle
import queue
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

TOKEN_BYTES = 32
_LENGTH = struct.Struct("!Q")
# The system finds a machine that has vanished within 40 s, however busy this process is.
_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}
_SECONDS_FOR_A_TOKEN = 5


@dataclass(frozen=True)
class End:
    """The last message. Without a result or an error, the connection has broken."""

    result: Any = None
    error: BaseException | None = None
    # The error only says that another process has gone.
    is_echo: bool = False


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _PROBES.items():
            with suppress(AttributeError, OSError):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._connection, self._sending = connection, threading.Lock()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.own_address: str = connection.getsockname()[0].removeprefix("::ffff:")
        self.end: End | None = None
        self.on_end: Callable[[End], None] = lambda _: None
        threading.Thread(target=self._listen, daemon=True).start()

    @classmethod
    def to(cls, host: str, port: int, token: bytes, seconds: float) -> "Link":
        connection = socket.create_connection((host, port), seconds)
        connection.sendall(token)
        return cls(connection)

    @classmethod
    def accepted(cls, server: socket.socket, token: bytes) -> "Link | None":
        """None if nobody came in the server's time, or a stranger did. Nothing is unpickled before the token."""
        try:
            connection, _ = server.accept()
        except TimeoutError:
            return None
        connection.settimeout(_SECONDS_FOR_A_TOKEN)
        with suppress(OSError), connection.makefile("rb", buffering=0) as stream:
            if hmac.compare_digest(stream.read(TOKEN_BYTES) or b"", token):
                return cls(connection)
        connection.close()
        return None

    def send(self, message: Any) -> None:
        """A failure shows as the link's end."""
        content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending, suppress(OSError):
            self._connection.sendall(_LENGTH.pack(len(content)))
            self._connection.sendall(content)

    def receive(self, seconds: float | None = None) -> Any:
        """The next message. After the last, that one again; and None if the time runs out."""
        while True:
            # On Windows, only a wait with a limit lets Ctrl-C through.
            with suppress(queue.Empty):
                if isinstance(message := self._inbox.get(timeout=seconds or 1), End):
                    self._inbox.put(message)
                return message
            if seconds:
                return None

    def close(self) -> None:
        self.on_end = lambda _: None
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _listen(self) -> None:
        end = End()
        with suppress(Exception), self._connection.makefile("rb") as stream:
            while not isinstance(message := pickle.loads(stream.read(*_LENGTH.unpack(stream.read(_LENGTH.size)))), End):
                self._inbox.put(message)
                del message
            end = message
        self.end = end
        self._inbox.put(end)
        self.on_end(end)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen_for(host: str) -> socket.socket:
    """On a free port, for processes that know this machine as `host`."""
    if is_loopback(host):
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    # Here its name may stand for an address that only this machine has.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
