"""How long the sampler and the learner sat idle over a whole run."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxagents.runs.logged import known

_NEGLIGIBLE_COMPILING = 0.02
"""A step counts as one that compiled if more than this share of its time went to that."""


def compiled(line: Mapping[str, Any]) -> bool:
    """Returns whether a step spent time on compiling. If that was not logged, step 1 did."""
    if line.get("time/compile") is None:
        return line["step"] == 1
    return line["time/compile"] > _NEGLIGIBLE_COMPILING * line["time/step"]


def idle_time(metrics: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """For each side that logged any: the seconds by cause, and those of the same steps in all."""
    found = []
    for side in ("sampler", "learner"):
        prefix = f"time/{side}_idle/"
        names = dict.fromkeys(name for line in metrics for name in line if name.startswith(prefix))
        # A run that an earlier release began has steps with none, which would dilute the shares.
        lines = [line for line in metrics if any(known([line], name) for name in names)]
        if seconds := sum(known(lines, "time/step")):
            causes = {name.removeprefix(prefix): sum(known(lines, name)) for name in names}
            found.append({"side": side, "steps": len(lines), "seconds": seconds, "causes": causes})
    return found
