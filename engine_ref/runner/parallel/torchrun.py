"""Connects ranks that torchrun started to the scheduler's process, which runs beside rank 0."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from engine_ref.config import EngineConfig
from engine_ref.errors import ConfigError

if TYPE_CHECKING:  # The HTTP process imports this module, and never torch.
    from torch.distributed import Store  # type: ignore[attr-defined]

JOIN_TIMEOUT_S = 1800  # A host may have to download the model first.
CONNECT_TIMEOUT_S = 10
LOOPBACK = "lo"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def use_interface(name: str) -> None:
    os.environ.update(dict.fromkeys(INTERFACE_VARIABLES, name))


@dataclass(frozen=True)
class Torchrun:
    rank: int
    local_rank: int
    world_size: int
    host: str  # Rank 0's.

    @staticmethod
    def find(config: EngineConfig) -> "Torchrun | None":
        """Read torchrun's variables from the environment, if it started this process."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        rank, local_rank, size, local_size = (
            int(os.environ[name])
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        )
        if size != config.world_size:
            raise ConfigError(
                f"torchrun started {size} ranks, which is not --tensor-parallel "
                f"{config.tensor_parallel} × --pipeline-parallel {config.pipeline_parallel}."
            )
        host = "127.0.0.1" if local_size == size else os.environ["MASTER_ADDR"]
        return Torchrun(rank, local_rank, size, host)

    def store(self, is_scheduler: bool = False) -> "Store":
        from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

        store = TCPStore(
            self.host,
            int(os.environ["MASTER_PORT"]),
            is_master=is_scheduler and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            timeout=timedelta(seconds=JOIN_TIMEOUT_S),
            wait_for_workers=False,
        )
        # torchrun's store outlives a restart, with the last attempt's addresses in it.
        return PrefixStore(f"tokendyno/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)

    def choose_interface(self) -> None:
        """Listen on the interface that leads to rank 0, unless the user has named one."""
        family, address = self._resolved()
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((address, 1))  # This sends nothing.
            own = route.getsockname()[0]
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == own for entry in entries):
                for variable in INTERFACE_VARIABLES:
                    os.environ.setdefault(variable, name)

    def accept_others(self, store: "Store") -> list[socket.socket]:
        """Accept a connection from each rank but 0. The port closes once all have connected."""
        family, address = self._resolved()
        try:
            with socket.create_server((address, 0), family=family) as listener:
                listener.settimeout(JOIN_TIMEOUT_S)
                store.set("scheduler_port", str(listener.getsockname()[1]))
                return [listener.accept()[0] for _ in range(self.world_size - 1)]
        except OSError as error:
            raise ConfigError(
                f"Not every rank joined at {address}: {error}. See the other hosts' logs."
            ) from None

    def connect(self, store: "Store") -> socket.socket:
        port = int(store.get("scheduler_port"))
        try:
            return socket.create_connection((self.host, port), CONNECT_TIMEOUT_S)
        except OSError as error:
            raise ConfigError(
                f"Cannot reach rank 0 at {self.host}:{port}: {error}. Give torchrun's "
                "--master-addr as an IP address, and let the hosts reach each other on any port."
            ) from None

    def _resolved(self) -> tuple[socket.AddressFamily, str]:
        family, *_, address = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)[0]
        return family, str(address[0])
