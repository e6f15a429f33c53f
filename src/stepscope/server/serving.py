"""Running the dashboard on a port."""

import errno
import socket
from contextlib import suppress

import uvicorn

from stepscope.api.configuring import RuleSet
from stepscope.errors import StepscopeError
from stepscope.read.logdir import Logdir
from stepscope.server.app import create_app, is_loopback
from stepscope.storage.local import reason

DEFAULT_PORT = 6007


class Server:
    """It listens from the moment it is made, so its URL can be announced before it runs."""

    def __init__(self, logdir: Logdir, rules: RuleSet, host: str, port: int | None) -> None:
        self._socket = _listen(host, port)
        address, port = self._socket.getsockname()[:2]
        self.is_private = is_loopback(address)
        self.url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        app = create_app(logdir, rules, loopback=self.is_private)
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))

    def run(self) -> None:
        """Serve until interrupted."""
        with self._socket, suppress(KeyboardInterrupt):
            self._server.run([self._socket])


def _listen(host: str, port: int | None) -> socket.socket:
    """With no port asked for, take the usual one or else any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    wanted = DEFAULT_PORT if port is None else port
    try:
        return socket.create_server((host, wanted), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        why = reason(error).partition(" (while")[0]
        raise StepscopeError(
            f"Cannot listen on {host} port {wanted}: {why}. Choose another --host or --port."
        ) from None
