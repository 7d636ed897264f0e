"""For a machine with a GPU and no network. Weights are random, and results are JSON lines.

  0.6b, 8b, tiny       whole RL steps of the search team; 8b trains with LoRA, and tiny suits a CPU
  resume               trains mhgpo:demo, kills it and resumes it
  passes-SHAPE         checks bfloat16 against float32, and times each pass beside transformers

Each part runs in a process of its own, so that it has the whole device. Flags of the form
--config.KEY=VALUE change the steps' or the demo's config, as --config.rollout.lag=1 does.
It fails if any check does.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from parts.shapes import CONFIGS

_XLA_FLAGS = {
    "deterministic": "--xla_gpu_deterministic_ops=true",
    "one-graph": "--xla_gpu_enable_command_buffer="
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
}
_SYSTEMS = ("jaxagents", "transformers")


def _results(part: str, system: str, flags: list[str]) -> Iterator[dict[str, Any]]:
    if part.startswith("passes-"):
        from parts import passes

        run = passes.run_jaxagents if system == "jaxagents" else passes.run_transformers
        yield run(passes.SHAPES[part.removeprefix("passes-")])
        return
    from jaxagents.config.overrides import parse_flags

    overrides = parse_flags(dict(flag.removeprefix("--config.").split("=", 1) for flag in flags))
    if part == "resume":
        from parts import resume

        yield from resume.run(overrides)
    else:
        from parts import steps

        yield from steps.run(part, overrides)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "parts",
        nargs="+",
        choices=[*CONFIGS, "resume", *(f"passes-{s}" for s in CONFIGS)],
        metavar="PART",
    )
    parser.add_argument(
        "--xla", choices=_XLA_FLAGS, help="what bit-for-bit repeats cost, or one CUDA graph gains"
    )
    parser.add_argument("--system", choices=_SYSTEMS, help="run only this one, in this process")
    args, flags = parser.parse_known_args()
    for flag in flags:
        if not (flag.startswith("--config.") and "=" in flag) or any(
            "passes" in p for p in args.parts
        ):
            parser.error(f"unrecognized argument for these parts: {flag}")
    if args.xla:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_XLA_FLAGS[args.xla]}"
    failed = False
    for part in args.parts:
        if args.system:
            for result in _results(part, args.system, flags):
                print(json.dumps({"part": part, "system": args.system, **result}), flush=True)
                failed |= not result.get("passed", True)
            continue
        for system in _SYSTEMS if part.startswith("passes-") else _SYSTEMS[:1]:
            failed |= bool(
                subprocess.call([sys.executable, __file__, part, "--system", system, *flags])
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
