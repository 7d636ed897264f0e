"""Defines the command `serve`, which offers a trained team over HTTP."""

import argparse
import ipaddress
import json
import os
import secrets
from typing import Any

from jaxagents.cli.using import add_step, add_trust
from jaxagents.config.overrides import parse_flags
from jaxagents.types.errors import UserError

_KEY = "JAXAGENTS_API_KEY"


def register(commands: argparse._SubParsersAction) -> None:
    """Adds `serve` to the command line."""
    summary = "Offer a run's team and roles over OpenAI's and Anthropic's APIs."
    parser = commands.add_parser("serve", help=summary, description=summary)
    parser.add_argument("run_folder", metavar="DIR")
    parser.add_argument("--host", default="127.0.0.1", help=f"any but loopback needs ${_KEY}")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    add_step(parser)
    add_trust(parser)
    parser.set_defaults(run=_serve, overrides={})


def _serve(args: argparse.Namespace) -> None:
    from jaxagents.api import load
    from jaxagents.cli.masked_desk import MaskedDesk
    from jaxagents.inference.serving import Service
    from jaxagents.rollout.gateway.server import chat_app
    from jaxagents.support.serving import http_server, listen

    key = os.environ.get(_KEY, "").strip()
    if not (key or _is_loopback(args.host)):
        raise UserError(f"To listen on {args.host}, set {_KEY} to the key that callers must give.")
    team = load(args.run_folder, parse_flags(args.overrides), step=args.step, trust=args.trust)
    listener, url = listen(args.host, args.port)
    service = Service(team)
    desk = MaskedDesk(service)

    def desk_of(given: str) -> Any:
        return desk if not key or secrets.compare_digest(given.encode(), key.encode()) else None

    ready = {"base_url": f"{url}/v1", "models": service.models(), "step": team.step}
    print(json.dumps(ready), flush=True)
    try:
        http_server(chat_app(desk_of)).run([listener])
    finally:
        service.job.cancel()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
