"""The teacher: a frozen model that scores the student's tokens, and is not needed afterwards."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ml_collections import ConfigDict

from jaxagents.config.roles import POLICY, START, TEACHER, model_names, trained_weights
from jaxagents.distributed import hosts
from jaxagents.models.architecture import Architecture
from jaxagents.models.decoder import Params
from jaxagents.models.weights import load_weights
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logged import compile_seconds
from jaxagents.runs.references import Reference
from jaxagents.support.files import writing
from jaxagents.training.annotation import Score
from jaxagents.training.model import Model, Models, architecture_of, find_model
from jaxagents.training.setup import Setup
from jaxagents.training.stored_weights import StoredWeights
from jaxagents.types.errors import UserError


@dataclass(frozen=True)
class Teacher:
    """A teacher that has been checked against its students, and whose weights are not yet read."""

    model: Model
    students: Models
    read_weights: Callable[[], Params]
    record: dict[str, float] = field(default_factory=dict)
    """If it is a run: the step that teaches, and the tokens and seconds that it took."""

    def load(self, copy_into: RunFolder | None = None) -> Score:
        """Reads the weights, and returns the function that scores calls with them.

        With `copy_into`, it also saves the teacher in that run, which then needs no source.
        """
        model, params = self.model, self.read_weights()
        if copy_into:
            _save_copy(model, params, copy_into)
        # Its passes keep no activations, so packs that a student can train on fit too.
        packs = max((one.pack_tokens for one in self.students.values() if one.trained), key=max)
        model.pack_tokens = tuple(sorted({*packs, max(*packs, model.max_length)}))
        learner = model.learner(lora=None)
        return partial(learner.score, learner.scorer(params))


def may_vanish(source: str) -> bool:
    """Returns whether a teacher is a run or a folder, which its owner may train on or delete."""
    return Reference.of(source).is_run() or Path(source).expanduser().is_dir()


def copied_teacher(folder: RunFolder, students: Models) -> Teacher | None:
    """Returns the copy that a run keeps of its teacher, or None if it has no usable one."""
    if not folder.teacher_weights.steps():
        return None
    try:
        model = Model(folder.teacher_model, students.config, key=None)
    except UserError:
        return None
    read = partial(folder.teacher_weights.start, "", model.layout(model.dtype))
    return Teacher(model, students, read)


def _save_copy(model: Model, params: Params, folder: RunFolder) -> None:
    if hosts.is_first():
        with writing(folder.teacher_model):
            folder.teacher_model.mkdir(parents=True, exist_ok=True)
            model.describe_in(folder.teacher_model)
    with folder.teacher_weights.writing():
        folder.teacher_weights.save_start({"": params})


def needs_teacher(setup: Setup) -> bool:
    """Whether the run needs a teacher other than its own starting weights."""
    return TEACHER in setup.method.needs and setup.config.teacher.source != START


def teacher_architecture(
    config: ConfigDict, needs: Collection[str], student: Architecture
) -> Architecture | None:
    """It fetches no weights. A teacher that is trained first has the student's model."""
    if TEACHER not in needs or (source := config.teacher.source) == START:
        return None
    if not source:
        return student
    return architecture_of(source)


def check_teacher(source: str, step: int | None, setup: Setup, students: Models) -> Teacher:
    """Refuses a teacher that does not fit. `source` is a run, a model folder or a hub name."""
    config, stored, record = setup.config, None, dict[str, float]()
    if (run := Reference.of(source)).is_run():
        folder = RunFolder(run.run)
        theirs = folder.config({"mesh": config.mesh, "model.dtype": config.model.dtype})
        if trained_weights(theirs) != [POLICY]:
            raise UserError(
                f"The teacher {source} has no one policy for all its roles. Export a role's "
                "weights, and give that folder as teacher.source."
            )
        record["step"] = step = folder.step(run.step if step is None else step)
        stored = StoredWeights(Models(folder.checked_models(theirs), theirs), folder, step)
        taken = folder.metrics_until(step)
        record |= {cost: sum(line[cost] for line in taken) for cost in ("tokens", "time/step")}
        if (compiling := compile_seconds(taken)) is not None:
            record["time/compile"] = compiling
    model = Model(stored.models.main.folder if stored else find_model(source), config, key=None)
    for key in sorted(setup.method.students()):
        if not model.chat.vocabulary.agrees_with(students[key].chat.vocabulary):
            raise UserError(
                f"The teacher {source} has another tokenizer than the student "
                f"{model_names(config)[key]}, so it cannot score the student's tokens."
            )

    def read_weights() -> Params:
        if stored:
            return model.frozen(stored.whole())
        return load_weights(model.folder, model.arch, model.mesh, model.dtype)

    return Teacher(model, students, read_weights, record)
