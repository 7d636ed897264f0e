"""The teacher: a frozen model that scores the student's tokens, and is not needed afterwards."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxagents.assembly.models import Model, Models, architecture_of, find_model
from jaxagents.assembly.setup import Setup
from jaxagents.assembly.stored_weights import StoredWeights
from jaxagents.config.recipes import build_config, written_in
from jaxagents.config.roles import MAIN_MODEL, POLICY, START, TEACHER, model_names, trained_weights
from jaxagents.distributed import hosts
from jaxagents.models.architecture import Architecture
from jaxagents.models.checkpoints.loading import load_weights
from jaxagents.models.decoder import Params
from jaxagents.runs.checkpoints import Damaged
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.logs.reader import compile_seconds
from jaxagents.runs.references import Reference
from jaxagents.support.files import write_text, writing
from jaxagents.support.progress import say
from jaxagents.types.errors import UserError
from jaxagents.types.tree import Call

Score = Callable[[Sequence[Call]], Mapping[Call, np.ndarray]]
"""This gives a number to each token of each call's reply, such as a teacher's log-prob."""

_SHARED_SECTIONS = (
    *("seed", "model", "lora", "data", "warm_start", "mesh", "sampler", "checkpoint"),
    *("eval", "log", "backend"),
)


@dataclass(frozen=True)
class Teacher:
    """Holds a teacher that has been checked against its students, before its weights are read."""

    model: Model
    students: Models
    read_weights: Callable[[], Params]
    record: dict[str, float] = field(default_factory=dict)
    """If it is a run, this has the step that teaches, and the tokens and seconds that it took."""

    def load(self, copy_into: RunFolder | None = None) -> Score:
        """Reads the weights, and returns the function that scores calls with them.

        With `copy_into`, it also saves the teacher in that run, which then needs no source.
        """
        model, params = self.model, self.read_weights()
        if copy_into:
            if hosts.is_first():
                with writing(copy_into.teacher_model):
                    copy_into.teacher_model.mkdir(parents=True, exist_ok=True)
                    model.describe_in(copy_into.teacher_model)
            with copy_into.teacher_weights.writing():
                copy_into.teacher_weights.save_start({MAIN_MODEL: params})
        # Its passes keep no activations, so packs that a student can train on fit too.
        packs = max((m.pack_tokens for m in self.students.values() if m.trained), key=max)
        sizes = sorted({*packs, max(*packs, model.max_length)})
        learner = model.learner(pack_tokens=sizes, lora=None)
        return partial(learner.score, learner.scorer(params))


def teacher_config(config: ConfigDict) -> ConfigDict:
    """Returns the config of `teacher.recipe`, with the student's model and data."""
    section = config.teacher
    if not section.recipe:
        raise UserError("This run needs a teacher. Set teacher.source or teacher.recipe.")
    shared = {key: config[key] for key in _SHARED_SECTIONS}
    shared["role"] = {key: config.role[key] for key in ("system", "chat", "template_args")}
    inherited = written_in(shared)
    shared["redact"] = [name for name in config.redact if name in inherited or "." not in name]
    first = build_config(section.recipe, shared | {"steps": section.steps})
    if first.teacher.recipe and not first.teacher.source:
        raise UserError(f"The teacher's recipe {section.recipe} trains a teacher of its own.")
    return first


def teacher_architecture(
    config: ConfigDict, needs: Collection[str], resumed: RunFolder | None = None
) -> Architecture | None:
    """Returns the teacher's architecture, if there is one, without fetching its weights."""
    if TEACHER not in needs or config.teacher.source == START:
        return None
    if copy := _copied_model(config, resumed):
        return copy.arch
    # A teacher that is trained first has the student's model.
    students = str(resumed.model) if resumed else config.model.name
    return architecture_of(config.teacher.source or students)


def _copied_model(config: ConfigDict, resumed: RunFolder | None) -> Model | None:
    """Returns the model of the copy that a run keeps of its teacher, if it has a usable one."""
    if resumed and resumed.teacher_weights.steps():
        with suppress(UserError):
            return Model(resumed.teacher_model, config, key=None)
    return None


def find_teacher(setup: Setup, students: Models, resumed: RunFolder | None) -> Teacher:
    """Returns the teacher that `teacher.source` names, or a resumed run's copy of it."""
    if resumed and (model := _copied_model(setup.config, resumed)):
        read = partial(resumed.teacher_weights.start, MAIN_MODEL, model.layout(model.dtype))
        return Teacher(model, students, read)
    return _checked_teacher(setup.config.teacher.source, resumed, setup, students)


def load_for_run(
    teacher: Teacher | None, setup: Setup, students: Models, folder: RunFolder, resumes: bool
) -> Score | None:
    """Loads a run's teacher, and stores in its folder what a resume needs to find it again.

    With no `teacher`, it is the one that the run has trained first. A host that only samples gets
    None.
    """
    source = setup.config.teacher.source
    check = partial(_checked_teacher, source or str(folder.teacher), folder if resumes else None)
    teacher = teacher or check(setup, students)
    if hosts.is_first() and not resumes:
        write_text(folder.teacher_record, json.dumps(teacher.record))
    if not students.main.learns:
        return None
    if teacher.model.folder == folder.teacher_model:
        try:
            return teacher.load()
        except Damaged:
            say("The run's copy of its teacher is damaged, and is made again.")
            teacher = check(setup, students)
    # The owner of a run or of a local folder may train it on, or delete it.
    may_vanish = source and (Reference.of(source).is_run() or Path(source).expanduser().is_dir())
    return teacher.load(copy_into=folder if may_vanish else None)


def _checked_teacher(
    source: str, resumed: RunFolder | None, setup: Setup, students: Models
) -> Teacher:
    """Refuses a teacher that does not fit. `source` is a run, a model folder or a hub name."""
    config, stored = setup.config, None
    record: dict[str, float] = {}
    if (run := Reference.of(source)).is_run():
        folder = RunFolder(run.run)
        # A teacher's run may have gone on since, and the student must keep its target.
        step = resumed.teaching_step() if resumed else None
        ours = {"mesh": config.mesh, "model.dtype": config.model.dtype}
        stored = StoredWeights.of_another_run(folder, run.step if step is None else step, ours)
        if trained_weights(stored.models.config) != [POLICY]:
            raise UserError(
                f"The teacher {source} has no one policy for all its roles. Export a role's "
                "weights, and give that folder as teacher.source."
            )
        taken = folder.metrics_until(stored.step)
        record["step"] = stored.step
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
