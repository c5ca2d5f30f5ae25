"""Messages between benchlib's own processes, over a private socket pair."""

import pickle
import select
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("!Q")


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def send(self, message: Any) -> None:
        body = pickle.dumps(message)
        self.socket.sendall(_LENGTH.pack(len(body)) + body)

    def ready(self, seconds: float) -> bool:
        """Whether a message, or the other side's end, arrives within that time."""
        if not hasattr(select, "poll"):
            return bool(select.select([self.socket], [], [], seconds)[0])
        # select() refuses descriptors above 1023, which a long-lived kernel can reach.
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def receive(self) -> Any:
        """The next message. Raises EOFError when the other side is gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def close(self) -> None:
        self.socket.close()

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            try:
                part = self.socket.recv(min(count - len(data), 65536))
            except ConnectionError:
                part = b""
            if not part:
                raise EOFError
            data += part
        return bytes(data)
