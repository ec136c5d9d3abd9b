"""`python -m harness.mock`: serves until it is stopped, and prints its URL once it listens."""

import argparse
import asyncio
import gc
import sys

import uvloop
from aiohttp import web

from harness.devices.host import allow_many_sockets
from harness.mock.behaviour import Behaviour, Fault
from harness.mock.server import Mock


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m harness.mock",
        description="A stand-in for an LLM server, with known timing and injectable faults.",
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0, help="by default, any free one")
    parser.add_argument("--until-eof", action="store_true", help="stop when standard input closes")
    known = parser.add_argument_group("behaviour", argument_default=argparse.SUPPRESS)
    known.add_argument("--ttft-ms", type=float, help="time to the first token (50)")
    known.add_argument("--itl-ms", type=float, help="time between tokens (10)")
    known.add_argument("--slots", type=count, help="requests served at once (no limit)")
    known.add_argument("--tokens-per-chunk", type=count)
    known.add_argument("--cold-start-ms", type=float, help="a stall at the first request")
    known.add_argument("--fault", type=Fault, choices=list(Fault))
    known.add_argument("--fault-every", type=count, metavar="N", help="hit every Nth request (1)")
    known.add_argument("--model", help="the served name (mock)")
    known.add_argument("--tokenizer", help="a tokenizer.json to count text prompts with")
    known.add_argument("--refuse", action="append", metavar="KEY", help="a field, such as tools")
    known.add_argument("--route", dest="routes", action="append", help="serve only these (all)")
    known.add_argument("--log-bodies", action="store_true", help="keep whole bodies in /log")
    return parser.parse_args()


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


async def serve(behaviour: Behaviour, host: str, port: int, until_eof: bool) -> None:
    runner = web.AppRunner(
        Mock(behaviour).application(),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    gc.collect()
    gc.freeze()  # A full collection would make every token late.
    print(f"http://{host}:{runner.addresses[0][1]}", flush=True)
    await (asyncio.to_thread(sys.stdin.read) if until_eof else asyncio.Event().wait())
    await runner.cleanup()


def main() -> None:
    options = vars(parse_arguments())
    host, port, until_eof = (options.pop(name) for name in ("host", "port", "until_eof"))
    allow_many_sockets()
    try:
        uvloop.run(serve(Behaviour(**options), host, port, until_eof))
    except OSError as error:
        sys.exit(f"The mock cannot listen on {host}:{port}: {error.strerror}.")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
