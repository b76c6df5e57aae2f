"""A loopback port in front of a server, from which a fault can strike at an exact statement."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Trap:
    """Springs once, at the `reply` that follows a client's `request`, before the client sees it.

    The `action` is told whose proxy it was. Without one, the connection is cut.
    """

    request: bytes
    reply: bytes
    action: Callable[[str], None] | None = None
    _once: threading.Lock = field(default_factory=threading.Lock)
    sprung: bool = False

    def spring(self, owner: str) -> bool:
        """Whether the reply is to be lost."""
        if not self._once.acquire(blocking=False):
            return False
        if self.action:
            self.action(owner)
        self.sprung = True
        return not self.action


class Proxy:
    def __init__(self, target: Path, owner: str = "") -> None:
        self.target, self.owner = target, owner
        self.trap: Trap | None = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.socket(socket.AF_UNIX) as server:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(str(self.target))
            armed, waiting = None, select.poll()
            for end in (client, server):
                waiting.register(end, select.POLLIN)
            while True:
                for number, _ in waiting.poll():
                    asked = number == client.fileno()
                    if not (data := (client if asked else server).recv(2**16)):
                        return
                    if asked and (trap := self.trap) and trap.request in data:
                        armed = trap
                    elif not asked and armed and armed.reply in data:
                        if armed is self.trap and armed.spring(self.owner):
                            return
                        armed = None
                    (server if asked else client).sendall(data)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
