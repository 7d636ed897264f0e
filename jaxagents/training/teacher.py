"""The teacher: a frozen model that scores the student's tokens, and is not needed afterwards."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxagents.config.roles import POLICY, START, TEACHER, trained_weights
from jaxagents.learning.learner import ScorePack
from jaxagents.models.weights import load_weights
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.storage import in_bucket
from jaxagents.support.hub import read_json
from jaxagents.training.model import Model, find_model
from jaxagents.training.setup import Setup
from jaxagents.training.stored_weights import StoredWeights
from jaxagents.types.errors import UserError


class Teacher(NamedTuple):
    load: Callable[[], ScorePack]
    record: dict[str, float]
    """If it is a run: the step that teaches, and the tokens and seconds that it took."""


def needs_teacher(setup: Setup) -> bool:
    """Whether the run needs a teacher other than its own starting weights."""
    return TEACHER in setup.method.needs and setup.config.teacher.source != START


def check_teacher(source: str, step: int | None, student: Model) -> Teacher:
    """Refuses a teacher that does not fit. `source` is a run, a model folder or a hub name."""
    config, stored, record = student.config, None, dict[str, float]()
    if in_bucket(source) or "format" in read_json(Path(source).expanduser() / "config.json"):
        folder = RunFolder(source)
        theirs = folder.config({"mesh": config.mesh, "model.dtype": config.model.dtype})
        if trained_weights(theirs) != [POLICY]:
            raise UserError(
                f"The teacher {source} has no one policy for all its roles. Export a role's "
                "weights, and give that folder as teacher.source."
            )
        record["step"] = step = folder.step(step)
        stored = StoredWeights(Model(folder.checked_model(), theirs), folder, step)
        taken = folder.metrics_until(step)
        record |= {cost: sum(line[cost] for line in taken) for cost in ("tokens", "time/step")}
    model = Model(stored.model.folder if stored else find_model(source), config)
    tokens = [one.chat.vocabulary.tokenizer.get_vocab() for one in (model, student)]
    if tokens[0] != tokens[1]:
        raise UserError(
            f"The teacher {source} has another tokenizer than the student, so it cannot score the "
            "student's tokens."
        )

    def load() -> ScorePack:
        if stored:
            params = model.frozen(stored.whole())
        else:
            params = load_weights(model.folder, model.arch, model.mesh, model.dtype)
        return model.learner(lora=None).scorer(params)

    return Teacher(load, record)
