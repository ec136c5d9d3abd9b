import io
from types import SimpleNamespace

from harness.run.ray.agent import Update
from harness.run.ray.node import Courier
from tests.reports.samples import results


def test_a_log_leaves_its_node_only_after_its_keys_are_overwritten(tmp_path):
    sent = io.BytesIO()
    courier = Courier(sent)
    courier.journal = SimpleNamespace(folder=tmp_path, results=results([]))
    (tmp_path / "engines").mkdir()
    (tmp_path / "engines/a.log").write_text("key: hunter2hunter2")
    courier.send(Update())
    (tmp_path / "engines/a.log").write_text("key: **************")  # Of the same size.
    courier.send(Update(done=True))
    assert b"hunter2" not in sent.getvalue() and b"key: ****" in sent.getvalue()
