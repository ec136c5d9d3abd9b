"""Load on a real Ray cluster, whose two nodes have a network namespace and a clock each."""

import asyncio
import importlib.util
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness.load.cluster import join
from harness.load.records import read_records
from harness.load.spec import LoadError
from harness.plan.reading import make_plan
from harness.plan.schema import PlanError
from harness.results.folder import load_results
from tests.harness.load.ray_cluster import CLOCK_AHEAD_S, HEAD

ISOLATED = "unshare --user --map-root-user --net --pid --mount-proc --fork --kill-child"
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs util-linux and iproute2")
    trial = "ip link add one type veth peer name two && unshare --net --uts --time --fork true"
    if subprocess.run([*ISOLATED.split(), "sh", "-c", trial], capture_output=True).returncode:
        pytest.skip("needs to make network and time namespaces")
    folder = tmp_path_factory.mktemp("ray")
    # Ray's socket paths must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        program = [sys.executable, "-m", "tests.harness.load.ray_cluster", folder, home]
        subprocess.run([*ISOLATED.split(), *program], cwd=Path(__file__).parents[3], check=True)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return json.loads((folder / "seen.json").read_text())


@needs_ray
def test_totals_across_two_nodes_equal_the_servers_own_log(folder, seen):
    metrics, log = seen["clean"]["metrics"], seen["clean"]["log"]
    assert metrics["requests_ok"] == len(log) == 24
    for count in ("input_tokens", "output_tokens"):
        assert metrics[count] == sum(served[count] for served in log)
    assert sorted(read_records(folder / "clean").requests["worker"]) == [0] * 12 + [1] * 12


@needs_ray
def test_a_nodes_clock_is_corrected_to_within_its_recorded_uncertainty(folder, seen):
    records = read_records(folder / "clean")
    near, far = records.header.workers
    assert far.host == "far-host" != near.host
    assert abs(near.clock_offset_ns) <= near.clock_uncertainty_ns
    assert abs(far.clock_offset_ns - CLOCK_AHEAD_S * 10**9) <= far.clock_uncertainty_ns
    slack_ns = max(near.clock_uncertainty_ns, far.clock_uncertainty_ns)
    arrivals_ns = sorted(served["arrived_ns"] for served in seen["clean"]["log"])
    assert all(
        sorted(records.requests["sent_ns"] - slack_ns)[n] < arrivals_ns[n] for n in range(24)
    )


@needs_ray
def test_a_killed_actor_makes_the_cell_invalid_and_is_replaced(seen):
    killed = seen["killed"]
    assert killed["findings"]["worker_lost"]["severity"] == "invalid"
    assert (killed["metrics"]["requests_ok"], killed["metrics"]["requests_failed"]) == (4, 4)
    assert "worker_lost" not in seen["quoted"]["findings"]


@needs_ray
def test_the_api_key_reaches_the_server_and_none_of_rays_logs(seen):
    assert "Bearer [redacted]" in seen["quoted"]["metrics"]["failures"][0]["sample"]
    assert seen["logs"] > 10
    assert seen["logs_with_key"] == 0


@needs_ray
def test_a_loopback_url_is_refused_where_other_nodes_would_send_to_it(seen):
    assert "cannot reach http://127.0.0.1:8000" in seen["loopback"]


@needs_ray
def test_a_plan_runs_each_engine_on_its_node_with_its_telemetry(folder):
    results = load_results(folder / "placed")
    nodes = {record.label: record.settings["node"] for record in results.environment.engines}
    assert nodes == {"near": HEAD, "far": "far-host"}
    assert not results.environment.alternated
    cells = {cell.engine: cell for cell in results.cells}
    headers = {name: read_records(folder / "placed" / cells[name].folder).header for name in nodes}
    assert headers["far"].workers[0].host == "far-host" != headers["near"].workers[0].host
    assert headers["far"].nonce == headers["near"].nonce
    assert all(cell.output_tokens == 32 and cell.telemetry.processes for cell in results.cells)
    assert (folder / "placed" / "engines" / "far.log").exists()


@needs_ray
def test_a_node_that_fails_costs_only_its_unfinished_cells_and_leaves_no_engine(folder, seen):
    results = load_results(folder / "broken")
    short, long = (cell for cell in results.cells if cell.engine == "far")
    near = [cell.findings[0].message for cell in results.cells if cell.engine == "near"]
    assert short.requests_ok == 4
    assert "The node far-host failed" in long.findings[0].message
    assert ["Cannot find no-such-program" in message for message in near] == [True, True]
    assert (seen["broken_exit"], seen["engines_left"]) == (4, 0)


@pytest.mark.parametrize("address", ["local", "auto", "", "ray://127.0.0.1:10001", "127.0.0.1:x"])
def test_only_a_host_and_port_is_taken_so_that_no_cluster_is_ever_started(address):
    with pytest.raises(LoadError, match="HOST:PORT"):
        asyncio.run(join(address))


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as unheard, pytest.raises(LoadError, match="No Ray cluster answers"):
        unheard.bind(("127.0.0.1", 0))
        asyncio.run(join(f"127.0.0.1:{unheard.getsockname()[1]}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('engines = [{kind = "ref", node = "a"}]', "--ray"),
        ('ray = "a:1"\nengines = [{kind = "ref", node = "a"}, {kind = "vllm"}]', "vllm needs one"),
    ],
)
def test_a_plan_places_all_its_engines_on_a_cluster_or_none(tmp_path, text, message):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(PlanError, match=message):
        make_plan(tmp_path / "plan.toml")
