"""The teacher: a frozen model that scores the student's tokens, and is not needed afterwards."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config
from jaxagents.errors import UserError
from jaxagents.files import read_lines
from jaxagents.hub import read_json
from jaxagents.learning.learner import Scorer
from jaxagents.model.weights import load_weights
from jaxagents.rollout.setting import POLICY
from jaxagents.run.folder import RunFolder
from jaxagents.run.models import Model, find_model
from jaxagents.run.roles import trained_weights
from jaxagents.run.storage import in_bucket
from jaxagents.run.stored_weights import StoredWeights

_INHERITED = (
    *("seed", "model", "lora", "data", "warm_start", "mesh", "sampler", "checkpoint"),
    *("eval", "log", "backend"),
)


class Teacher(NamedTuple):
    load: Callable[[], Scorer]
    record: dict[str, float]
    """If it is a run: the step that teaches, and the tokens and seconds that it took."""


def stage_one(config: ConfigDict) -> ConfigDict | None:
    """The config that trains the teacher, unless one is given. It shares the model and data."""
    section = config.teacher
    if section.source:
        return None
    if not section.recipe:
        raise UserError("This run needs a teacher. Set teacher.source or teacher.recipe.")
    shared = {key: config[key] for key in _INHERITED}
    shared["role"] = {key: config.role[key] for key in ("system", "chat", "template_args")}
    return build_config(section.recipe, shared | {"steps": section.steps})


def check_teacher(source: str, step: int | None, student: Model, config: ConfigDict) -> Teacher:
    """Refuses a teacher that does not fit. `source` is a run, a model folder or a hub name."""
    stored, record = None, dict[str, float]()
    if in_bucket(source) or "format" in read_json(Path(source).expanduser() / "config.json"):
        folder = RunFolder(source)
        theirs = folder.config({"mesh": config.mesh, "model.dtype": config.model.dtype})
        if trained_weights(theirs) != [POLICY]:
            raise UserError(
                f"The teacher {source} has no one policy for all its roles. Export a role's "
                "weights, and give that folder as teacher.source."
            )
        record["step"] = step = folder.step(step)
        stored = StoredWeights(Model(folder.model, theirs), folder, step)
        taken = [line for line in read_lines(folder.metrics) if line["step"] <= step]
        record |= {cost: sum(line[cost] for line in taken) for cost in ("tokens", "time/step")}
    model = Model(stored.model.folder if stored else find_model(source), config)
    tokens = [one.chat.vocabulary.tokenizer.get_vocab() for one in (model, student)]
    if tokens[0] != tokens[1]:
        raise UserError(
            f"The teacher {source} has another tokenizer than the student, so it cannot score the "
            "student's tokens."
        )

    def load() -> Scorer:
        if stored:
            params = model.frozen(stored.whole())
        else:
            params = load_weights(model.folder, model.arch, model.mesh, model.dtype)
        return model.learner(lora=None).scorer(params)

    return Teacher(load, record)
