"""A TCP relay in front of a server, which can be slow, break connections or swallow replies."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, endpoint, bytes_a_second=None):
        host, port = endpoint.split(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried = bytearray()
        self.breaks = self.connections = 0
        self._bytes_a_second = bytes_a_second
        self._break_at = None
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_next(self, direction):
        """The next "request" or "reply" goes nowhere, and its connection breaks."""
        self._break_at = direction

    def cut(self):
        """Breaks the connections that are open."""
        for each in self._sockets[:]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [near, far]
                self.connections += 1
                for arguments in ((near, far, "request"), (far, near, "reply")):
                    arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def _relay(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if self._break_at == direction and (b"Step" in data or b"Pushed" in data):
                    self._break_at, self.breaks = None, self.breaks + 1
                    break
                self.carried += data
                if self._bytes_a_second:
                    time.sleep(len(data) / self._bytes_a_second)
                sink.sendall(data)
        for each in (source, sink):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
