"""Whole runs in which keys are planted in the log, the URL, the tags and the replies."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path
from random import Random
from urllib.parse import quote

import pytest

from harness.results.folder import load_results
from harness.run.destination import keep_private
from tests.tokendyno.odd_server import OUTPUT_TOKENS, Handler, event, odd_server, stream
from tests.tokendyno.planted import Planter

ONCE = ("--repeats", 1, "--warmup", 0)


pytestmark = pytest.mark.usefixtures("undrawn")


def everything(*endings):
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert any(path.suffix == ".gz" for path in files)
    data = [gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in files]
    said = [text.encode() for ended in endings for text in (ended.out, ended.err)]
    return b"\n".join([*data, *said, *(bytes(path) for path in files)])


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_key_is_nowhere_in_the_run_folder_or_the_output(cli, monkeypatch, seed):
    random = Random(seed)
    planter = Planter(random)
    records = [planter.body(max_tokens=OUTPUT_TOKENS) for _ in range(12)]
    Path("log.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    in_path = ["", "sk-", "key="][seed] + planter.plain()
    for name in ("GATEWAY", "VERSION_CODE", "DEPLOY_TOKEN"):
        monkeypatch.setenv(name, planter.plain())
    tags = [f"note={planter.shaped()}", f"apiKey={planter.plain()}", f"by={planter.planted[-3]}"]
    statuses = iter(range(400, 499))

    def below_the_key(handler):
        parsed = parse_request(handler)
        handler.asked = handler.path
        handler.path = handler.path.removeprefix(f"/{in_path}").partition("?")[0]
        return parsed

    def repeat(handler, body):
        said = [handler.asked, handler.headers["Authorization"], planter.shaped()]
        text = random.choice([str, json.dumps, quote])(" ".join(random.sample(said, 3)))
        replies = [(next(statuses), text.encode()), (200, event(error={"message": text}))]
        handler.answer(*random.choice([*replies, (200, stream(body))]))

    parse_request = Handler.parse_request
    monkeypatch.setattr(Handler, "parse_request", below_the_key)
    with odd_server(repeat, model=f"model of {planter.shaped()}") as flags:
        flags[1] += f"/{in_path}/v1?code=${{VERSION_CODE}}"
        flags += ["--api-key-env", "GATEWAY", "--workload", "log.jsonl", *ONCE]
        flags += [word for tag in tags for word in ("--tag", tag)]
        endings = [cli("bench", *flags, "--dry-run"), cli("bench", *flags)]
    (cell,) = load_results("run").cells
    assert cell.requests_ok and len(cell.failures) > 1
    assert planter.found_in(everything(*endings)) == []


def test_only_the_owner_sees_a_run_with_own_prompts_and_its_results_do_not_quote_them(cli):
    Path("own.jsonl").write_text('{"prompt": "Write to Zoe about her salary of 91,000."}\n')
    with odd_server(lambda handler, body: handler.answer(400, {"invalid": body})) as flags:
        cli("bench", *flags, *ONCE, "--workload", "own.jsonl")
    assert Path("run").stat().st_mode & 0o777 == 0o700
    assert Path("run/.gitignore").read_text().endswith("\n*\n")
    (failure,) = load_results("run").cells[0].failures
    assert '"prompt": "[prompt]"' in failure.sample
    assert not [path for path in Path("run").glob("*.*") if "salary" in path.read_text()]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_ignores_the_prompts_and_none_of_the_users_other_files(tmp_path):
    for name in ("new", "mine"):
        (tmp_path / name).mkdir()
    (tmp_path / "mine/notes.txt").touch()
    for name in ("new", "mine"):
        keep_private(tmp_path / name)
        (tmp_path / name / "workloads").mkdir(exist_ok=True)
        (tmp_path / name / "workloads/a.jsonl.gz").touch()
    command = "git init -q && git ls-files --others --exclude-standard new mine"
    seen = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert seen.stdout == "mine/notes.txt\n"
