"""The layout of a run folder, and the reading and writing of what stands at its top."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxagents.config.recipes import build_config
from jaxagents.config.roles import WeightsName, model_names
from jaxagents.runs import backups, diagnosis, migration, stored_config, trust
from jaxagents.runs.checkpoints import Checkpoints
from jaxagents.runs.formats import read_stored
from jaxagents.runs.inputs import Inputs, changed_files
from jaxagents.runs.logs.reader import LoggedRun
from jaxagents.runs.logs.scores import History
from jaxagents.runs.paths import relative_to
from jaxagents.runs.storage import storage_at
from jaxagents.support.files import file_digest, read_lines, write_lines, write_text
from jaxagents.support.hub import read_json
from jaxagents.support.secrets import without_secrets
from jaxagents.types.errors import UserError

_BY_STEP = ("episodes", "evals", "eval_episodes")


class RunFolder:
    """Opens a run folder, on a disk or in a bucket. docs/runs.md lists its files.

    Attributes:
        location: Where the run is.
        path: A local folder with its small files. For a bucket it is a copy, with no checkpoints.
        checkpoints: The run's checkpoints.
        teacher: The folder of a teacher that the run trains first.
        teacher_model, teacher_weights: The run's copy of a teacher from outside the folder.
    """

    def __init__(self, location: epath.PathLike) -> None:
        self._storage = storage_at(location)
        self._storage.fetch("*.json", "*.jsonl", "model/*", "model/@*/*", "backup/*")
        self._storage.fetch("teacher_copy/model/*")
        self.location, self.path = self._storage.location, self._storage.path
        self.config_file = self.path / "config.json"
        self.model = self.path / "model"
        self.usage = self.path / "usage.json"
        self.teacher = self.location / "teacher"
        self.teacher_record = self.path / "teacher.json"
        self.teacher_model = self.path / "teacher_copy/model"
        self.teacher_weights = Checkpoints(self.location / "teacher_copy/weights", self.publish)
        self.warm_start = self.location / "warm_start"
        self.warm_start_log = self.path / "warm_start.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.questions = self.path / "questions.json"
        self.evals = self.path / "evals.jsonl"
        self.checkpoints = Checkpoints(self.location / "checkpoints", before_save=self.publish)

    def step_file(self, kind: str, step: int) -> Path:
        """Returns one step's file in `episodes`, `evals` or `eval_episodes`."""
        return self.path / kind / f"{step:06d}.jsonl"

    def stored(self) -> dict[str, Any]:
        """Returns the content of `config.json`, in today's format."""
        return read_stored(self.config_file, self.location)

    def inputs(self) -> Inputs:
        """Returns what the run rests on. It is empty unless the run has a checkpoint."""
        holds_run = self.config_file.exists() and self.checkpoints.steps()
        return Inputs(**self.stored()["inputs"]) if holds_run else Inputs()

    def inputs_if_trained(self) -> Inputs | None:
        """Returns the inputs that a resume must keep. A run that has not trained has none."""
        return self.inputs() if self.has_trained() else None

    def teaching_step(self) -> int | None:
        """Returns the step of another run that teaches this one, if one does."""
        return read_json(backups.intact(self.teacher_record)).get("step")

    def config(self, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
        """Returns the stored config, with any overrides."""
        # The mesh is that of the machine which trained. This one may have other devices.
        stored = {key: value for key, value in self.stored()["config"].items() if key != "mesh"}
        return build_config(stored, overrides)

    def step(self, wanted: int | str | None) -> int:
        """Returns the step that a number or "best" stands for. None stands for the latest."""
        if isinstance(wanted, str):
            if wanted != "best":
                raise UserError(f"A step is a number or best, not {wanted!r}.")
            wanted = LoggedRun(self.path).best_line()["step"]
        steps = self.checkpoints.steps()
        if not steps or wanted not in (None, *steps):
            which = "yet" if wanted is None else f"of step {wanted}"
            raise UserError(f"{self.location} has no checkpoint {which}. It has steps {steps}.")
        return steps[-1] if wanted is None else wanted

    def metrics_until(self, step: int) -> list[dict[str, Any]]:
        """Returns the lines of `metrics.jsonl` up to and with a step."""
        return [line for line in read_lines(backups.intact(self.metrics)) if line["step"] <= step]

    def evaluations(self) -> list[dict[str, Any]]:
        """Returns the lines of `evals.jsonl`, in today's format."""
        lines = read_lines(backups.intact(self.evals))
        config = self.stored()["config"] if lines else {}
        return [migration.updated_evaluation(line, config) for line in lines]

    def history(self, step: int) -> History:
        """Returns what finished episodes have earned before an evaluation of `step`."""
        earlier = [line for line in self.evaluations() if line["step"] < step]
        *_, last = [{}, *self.metrics_until(step)]
        return History(earlier, last.get("lowest_reward"))

    def model_files(self, key: str) -> Path:
        """Returns the folder with the config and the tokenizer of the model that has this key."""
        return self.model / WeightsName.of("", key)

    def checked_models(self, config: ConfigDict) -> dict[str, Path]:
        """Returns each model's folder by its key, and refuses files that are not as stored.

        A lost template or a cut tokenizer would else change every prompt in silence.
        """
        if before := self.inputs().model:
            for name in changed_files(before, self.model_digests()):
                source = model_names(self.config()).get(WeightsName(name.rpartition("/")[0]).model)
                raise UserError(
                    f"{self.location}/model/{name} is not as the run stored it. Copy that file "
                    f"from the model {source}."
                )
        return {key: self.model_files(key) for key in model_names(config)}

    def model_digests(self) -> dict[str, str]:
        """Returns the digest of each file in `model/`."""
        files = sorted([*self.model.glob("[!.@]*"), *self.model.glob("@*/[!.]*")])
        return {file.relative_to(self.model).as_posix(): file_digest(file) for file in files}

    def refuse_untrusted(self, config: ConfigDict, given: Collection[str], training: bool) -> None:
        """Refuses code and servers that neither this user's runs nor the `given` keys vouch for."""
        as_stored = stored_config.as_stored(config)
        trust.refuse_untrusted(self.stored()["id"], as_stored, self.path, given, training)

    def has_trained(self) -> bool:
        """Returns whether the folder holds work. One whose gradient was always zero holds none."""
        if not (self.config_file.exists() and (steps := self.checkpoints.steps())):
            return False
        if steps != [0] or self.stored()["config"]["warm_start"]["steps"]:
            return True
        return any(line.get("grad_norm") != 0 for line in read_lines(backups.intact(self.metrics)))

    def clear(self) -> None:
        """Removes what a run left that stopped before it had trained anything."""
        self.checkpoints.clear()
        self.teacher_weights.clear()
        for name in ("model", "tensorboard", "teacher_copy"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        (self.path / diagnosis.FILE).unlink(missing_ok=True)
        self.forget_after(-1)

    def store(self, config: ConfigDict, header: Mapping[str, Any], inputs: Inputs) -> None:
        """Writes `config.json`, and notes that this user trusts what it names."""
        as_stored = stored_config.as_stored(config)
        stored = {"format": migration.FORMAT, **without_secrets(header)}
        stored["config"] = relative_to(as_stored, self.path)
        trust.remember(header["id"], as_stored, self.path)
        write_text(self.config_file, json.dumps(stored | {"inputs": vars(inputs)}, indent=2) + "\n")
        backups.back_up(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for one trainer, and first migrates it and restores damaged logs."""
        with self._storage.locked():
            self.fetch_logs()
            self._storage.fetch("set_aside/*/*.jsonl")
            if self.config_file.exists():
                self._migrate()
                if self.checkpoints.steps():
                    backups.restore(self.path)
            yield

    def _migrate(self) -> None:
        """Rewrites the folder in today's format. Only a trainer does that, and readers do not."""
        self.stored()  # Refuses what is no run, or a newer one.
        if migration.is_due(self.path):
            if (self.teacher / self.config_file.name).exists():
                with RunFolder(self.teacher).locked():
                    pass  # Taking its lock migrates it.
            migration.rewrite(self.path, self.publish)

    def fetch_logs(self) -> None:
        """Brings all that a report reads to `path`."""
        self._storage.fetch("*.json*", *(f"{f}/*.jsonl" for f in _BY_STEP))

    def publish(self) -> None:
        """Brings what was written in `path` to `location`."""
        self._storage.publish()

    def forget_after(self, step: int) -> None:
        """Sets aside what was logged after a checkpoint, as those steps will be taken again."""
        logs = {log: read_lines(log) for log in (self.metrics, self.evals)}
        later = {
            log: "".join(json.dumps(line) + "\n" for line in lines if line["step"] > step).encode()
            for log, lines in logs.items()
        }
        files = [
            file
            for folder in _BY_STEP
            for file in (self.path / folder).glob("[0-9]*.jsonl")
            if file.stem.isdecimal() and int(file.stem) > step
        ]
        lost = {log: text for log, text in later.items() if text}
        lost |= {file: file.read_bytes() for file in files}
        backups.set_aside(self.path, lost)
        for log, lines in logs.items():
            write_lines(log, [line for line in lines if line["step"] <= step])
        for file in files:
            file.unlink()
        backups.back_up(self.path)
