"""Starts the core's process, and then becomes the HTTP process while the core loads."""

import importlib.util
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from engine_ref.config import EngineConfig
from engine_ref.errors import ConfigError
from engine_ref.model.files import find_model
from engine_ref.runner.parallel.torchrun import Torchrun
from engine_ref.serve.options import ServerOptions
from tokendyno_errors import install_command

CORE_EXIT_S = 5.0


def serve(config: EngineConfig, options: ServerOptions) -> None:
    """Serve until SIGTERM or Ctrl-C, and return once the open requests have ended."""
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(f"The reference engine needs torch: {install_command('engine')}")
    if options.profile_dir and config.world_size > 1:
        raise ConfigError("Profiling works on one device only. Leave out --profile-dir.")
    if (torchrun := Torchrun.find(config)) and torchrun.rank:
        from engine_ref.runner.parallel.rank import follow

        follow(config, torchrun)  # Only rank 0 serves.
        return
    _allow_many_connections()
    with _listen(options.host, options.port) as listener:
        folder = find_model(config.model)
        with _core(msgspec.structs.replace(config, model=str(folder)), options) as core_end:
            import uvloop

            from engine_ref.serve.server import run_server

            uvloop.run(run_server(listener, core_end, folder, options))


def _listen(host: str, port: int) -> socket.socket:
    """Open the port. This comes first, so that a port in use is reported before the model loads."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
        ) from None


@contextmanager
def _core(config: EngineConfig, options: ServerOptions) -> Iterator[socket.socket]:
    ours, theirs = socket.socketpair()
    arguments = [str(theirs.fileno()), msgspec.json.encode(config).decode()]
    with theirs:
        process = subprocess.Popen(
            [
                sys.executable,
                "-Pm",
                "engine_ref.serve.worker",
                *arguments,
                options.profile_dir or "",
            ],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    try:
        yield ours
    finally:
        ours.close()
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=CORE_EXIT_S)
        process.kill()
        process.wait()


def _allow_many_connections() -> None:
    """Raise the limit on open files, since the usual 1,024 is less than the queue holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
