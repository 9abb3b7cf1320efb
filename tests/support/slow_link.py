"""A lossless link of any speed, in front of a worker's port."""

import socket
import threading
import time
from contextlib import suppress

from tests.support.cluster import free_port

_CHUNK_BYTES = 4096


class SlowLink:
    """Start the worker with `flags`. `bits_per_s` is towards it, and None is no limit."""

    def __init__(self, bits_per_s=None):
        self.bits_per_s, self._target = bits_per_s, ("127.0.0.1", free_port())
        self._listener = socket.socket()
        # A large buffer would close the sender's window for seconds, as no real link does.
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK_BYTES)
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        port = self._listener.getsockname()[1]
        self.flags = [f"--listen=127.0.0.1:{self._target[1]}", f"--advertise=127.0.0.1:{port}"]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            back = threading.Thread(target=self._pump, args=[far, near, False], daemon=True)
            back.start()
            self._pump(near, far, True)
            back.join()

    def _pump(self, source, sink, limited):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_CHUNK_BYTES):
                if limited and (rate := self.bits_per_s):
                    time.sleep(8 * len(data) / rate)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
