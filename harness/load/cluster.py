"""Runs load workers as actors on a Ray cluster that the user started. We never start one."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from harness.load.spec import LoadError
from harness.load.worker_process import WorkerHandle, WorkerLost
from tokendyno_errors import install_command

CONNECT_TIMEOUT_S = 10.0
RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}


async def join(address: str) -> "ClusterSite":
    own_ip = await asyncio.to_thread(_own_ip_towards, address)
    os.environ.update(RAY_SETTINGS)  # With auto-connect, any call could start a cluster.
    try:
        import ray
    except ImportError:
        raise LoadError(f"--ray needs Ray: {install_command('ray')}") from None
    joined = not ray.is_initialized()
    if joined:
        try:
            # In another thread, where it leaves our signal handlers alone.
            await asyncio.to_thread(
                ray.init,
                address=address,
                _node_ip_address=own_ip,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise LoadError(
                f"Cannot join the Ray cluster at {address}: {_cause(error)}. "
                "tokendyno must run on one of its nodes, with the same Python and Ray."
            ) from None
    return ClusterSite(ray, joined)


def _own_ip_towards(address: str) -> str:
    """Check that the cluster answers, and give our own IP address on the route to it.

    Ray itself would retry a dead address for minutes.
    """
    try:
        with socket.create_connection(_split(address), CONNECT_TIMEOUT_S) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise LoadError(
            f"No Ray cluster answers at {address} ({error.strerror or error}). "
            "Start one with `ray start --head`, and give the address that it prints."
        ) from None


def _split(address: str) -> tuple[str, int]:
    """Parse HOST:PORT and refuse all else. Given "local" or nothing, Ray would start a cluster."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise LoadError(
        f"--ray takes the head node's HOST:PORT, such as 10.0.0.5:6379, not {address!r}."
    )


class ClusterSite:
    def __init__(self, ray: Any, joined: bool) -> None:
        self._ray = ray
        self._joined = joined

    def _nodes(self) -> list[dict[str, Any]]:
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        return sorted(nodes, key=lambda node: (-_cores(node), node["NodeManagerAddress"]))

    def _core_nodes(self) -> list[str]:
        """List one node id for each core, taking the nodes in turn."""
        nodes = self._nodes()
        rounds = range(_cores(nodes[0]))
        if not rounds:
            raise LoadError("No node of the Ray cluster has a CPU to run a load worker on.")
        return [node["NodeID"] for turn in rounds for node in nodes if turn < _cores(node)]

    def check_reach(self, url: str) -> None:
        """Refuse a loopback URL, which on another node would reach some other server."""
        host = urlsplit(url).hostname or ""
        loopback = host.startswith("127.") or host in ("localhost", "::1", "0.0.0.0", "::")
        if loopback and set(self._core_nodes()) != {self._ray.get_runtime_context().get_node_id()}:
            raise LoadError(
                f"The cluster's other nodes cannot reach {url}. Give a URL that they can, or give "
                "each engine a node in a plan."
            )

    def workers_for(self, wanted: int) -> int:
        cores = self._core_nodes()
        return min(max(wanted, len(set(cores))), len(cores))

    async def start(self, place: int, patience_s: float) -> WorkerHandle:
        from harness.load.worker import Worker

        cores = self._core_nodes()
        return self._place(Worker, cores[place % len(cores)], 0, patience_s)

    def find(self, names: list[str]) -> list[str]:
        """Find the ids of the nodes with these addresses or host names."""
        nodes, node_ids = self._nodes(), []
        for name in names:
            named = [node["NodeID"] for node in nodes if name in _names(node)]
            if len(named) != 1 or named[0] in node_ids:
                known = ", ".join("{} ({})".format(*_names(node)) for node in nodes)
                raise LoadError(
                    f"{name!r} must name one node of the Ray cluster, and each node must be named "
                    f"in one way. It has: {known}."
                )
            node_ids += named
        return node_ids

    def take_over(self, node_id: str, actor_type: type, patience_s: float) -> WorkerHandle:
        """Start an actor that reserves the node's GPUs, so that Ray gives them to no one else."""
        (node,) = (node for node in self._ray.nodes() if node["NodeID"] == node_id)
        return self._place(actor_type, node_id, node["Resources"].get("GPU", 0), patience_s)

    def _place(
        self, actor_type: type, node_id: str, gpus: float, patience_s: float
    ) -> WorkerHandle:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It reserves no CPU: an actor that waited for one would hold up the run.
        actor_class = self._ray.remote(
            num_cpus=0,
            num_gpus=gpus,
            max_restarts=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )(actor_type)
        return ActorHandle(self._ray, actor_class.remote(), patience_s)

    def close(self) -> None:
        if self._joined:
            self._ray.shutdown()


class ActorHandle(WorkerHandle):
    """Talks to a Ray actor. The API key travels in calls, never in runtime_env, which Ray logs."""

    local = False

    def __init__(self, ray: Any, actor: Any, patience_s: float) -> None:
        super().__init__(patience_s)
        self._ray = ray
        self._actor = actor

    async def _exchange(self, message: bytes) -> bytes:
        try:
            answer: bytes = await self._actor.call.remote(message)
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(_cause(error)) from None
        return answer

    async def _end(self) -> None:
        self._ray.kill(self._actor)


def _cores(node: dict[str, Any]) -> int:
    return int(node["Resources"].get("CPU", 0))


def _names(node: dict[str, Any]) -> tuple[str, str]:
    return node["NodeManagerAddress"], node["NodeManagerHostname"]


def _cause(error: Exception) -> str:
    """Shorten one of Ray's long errors to its cause, which opens the last line."""
    last_line = str(error).strip().rpartition("\n")[2]
    return last_line.partition(". ")[0].strip(". ")[:200]
