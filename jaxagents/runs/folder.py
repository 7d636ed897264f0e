"""A run folder: its layout, and whether it holds the run that a command asks for."""

import json
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from jaxagents.config.overrides import flatten
from jaxagents.config.recipes import Recipe, build_config, shipped_name, written_in
from jaxagents.config.roles import model_names, model_of, on_model
from jaxagents.runs import backups, diagnosis, migration, retention, stored_config, trust
from jaxagents.runs.checkpoints import Checkpoints
from jaxagents.runs.formats import read_stored
from jaxagents.runs.inputs import Inputs, changed_files
from jaxagents.runs.logged import LoggedRun
from jaxagents.runs.paths import relative_to
from jaxagents.runs.scores import History
from jaxagents.runs.storage import entries, storage_at
from jaxagents.support.files import file_digest, read_lines, write_lines, write_text
from jaxagents.support.secrets import without_secrets
from jaxagents.types.errors import UserError

_BY_STEP = ("episodes", "evals", "eval_episodes")


class RunFolder:
    def __init__(self, location: epath.PathLike) -> None:
        self._storage = storage_at(location)
        self._storage.fetch("*.json", "*.jsonl", "model/*", "model/@*/*", "backup/*")
        self._storage.fetch("teacher_copy/model/*")
        self.location, self.path = self._storage.location, self._storage.path
        """`path` is always local. For a bucket it is a copy, with no checkpoints."""
        self.config_file = self.path / "config.json"
        self.model = self.path / "model"
        self.usage = self.path / "usage.json"
        self.teacher = self.location / "teacher"
        self.teacher_record = self.path / "teacher.json"
        self.teacher_model = self.path / "teacher_copy/model"
        """The config and the tokenizer of a teacher from outside the folder."""
        self.teacher_weights = Checkpoints(self.location / "teacher_copy/weights", self.publish)
        self.warm_start = self.location / "warm_start"
        self.warm_start_log = self.path / "warm_start.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.questions = self.path / "questions.json"
        self.evals = self.path / "evals.jsonl"
        self.checkpoints = Checkpoints(self.location / "checkpoints", before_save=self.publish)
        self._own: dict[str, Any] = {"id": uuid.uuid4().hex, "superseded": {}, "recipe": ""}
        self._own["recipe_retention"] = None
        """What `config.json` says of the run besides its config and inputs."""

    def episodes(self, step: int) -> Path:
        return self.path / "episodes" / f"{step:06d}.jsonl"

    def eval_items(self, step: int) -> Path:
        return self.path / "evals" / f"{step:06d}.jsonl"

    def eval_trees(self, step: int) -> Path:
        return self.path / "eval_episodes" / f"{step:06d}.jsonl"

    def stored(self) -> dict[str, Any]:
        return read_stored(self.config_file, self.location)

    def inputs(self) -> Inputs:
        """Empty unless the folder holds a run with a checkpoint."""
        holds_run = self.config_file.exists() and self.checkpoints.steps()
        return Inputs(**self.stored()["inputs"]) if holds_run else Inputs()

    def config(self, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
        # The mesh is that of the machine which trained. This one may have other devices.
        stored = {key: value for key, value in self.stored()["config"].items() if key != "mesh"}
        return build_config(stored, overrides)

    def step(self, wanted: int | str | None) -> int:
        """`wanted`, if it has a checkpoint. None stands for the latest."""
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
        return [line for line in read_lines(backups.sound(self.metrics)) if line["step"] <= step]

    def history(self, step: int) -> History:
        earlier = [line for line in read_lines(backups.sound(self.evals)) if line["step"] < step]
        *_, last = [{}, *self.metrics_until(step)]
        return History(earlier, last.get("lowest_reward"))

    def model_files(self, key: str) -> Path:
        return self.model / on_model("", key)

    def checked_models(self, config: ConfigDict) -> dict[str, Path]:
        """A lost template or a cut tokenizer would else change every prompt in silence."""
        if before := self.inputs().model:
            for name in changed_files(before, self.model_digests()):
                source = model_names(self.config()).get(model_of(name.rpartition("/")[0]))
                raise UserError(
                    f"{self.location}/model/{name} is not as the run stored it. Copy that file "
                    f"from the model {source}."
                )
        return {key: self.model_files(key) for key in model_names(config)}

    def model_digests(self) -> dict[str, str]:
        files = sorted([*self.model.glob("[!.@]*"), *self.model.glob("@*/[!.]*")])
        return {file.relative_to(self.model).as_posix(): file_digest(file) for file in files}

    def config_to_train(
        self, recipe: Recipe, overrides: Mapping[str, Any] | None, trusted: bool = False
    ) -> ConfigDict:
        """Returns the config that a command trains with in this folder.

        A shipped recipe may change between releases, so a run that it began keeps its config. Any
        run keeps the settings whose loss would delete checkpoints or reveal a secret.
        """
        written, name = written_in(recipe), shipped_name(recipe)
        config = build_config(written, overrides)
        self._own |= {"recipe": name, "recipe_retention": retention.set_by_recipe(written)}
        if not self.has_trained():
            return config
        stored = self.stored()
        self._own |= {key: stored[key] or self._own[key] for key in ("id", "superseded")}
        self._own["recipe"] = stored["recipe"]
        asked = stored_config.as_stored(config)
        if name and migration.began_with(stored, name, asked):
            config = stored_config.resumed_config(stored, overrides, name, config)
            self._own["recipe_retention"] = stored["recipe_retention"]
        else:
            overridden = written_in(overrides or {})
            kept = retention.kept_on_resume(stored, self._own["recipe_retention"], overridden)
            if "redact" not in overridden:
                declared = [*stored["config"]["redact"], *config.redact]
                config = build_config(config, {"redact": list(dict.fromkeys(declared))})
            config = build_config(config, kept)
        config = stored_config.with_vanished_paths(config, stored["config"])
        config = stored_config.without_superseded(config, stored)
        if not trusted:  # Whatever was taken from the folder, and not from the command.
            taken = stored_config.differences(asked, config, exactly=True)
            given = dict(flatten(config.to_dict())).keys() - taken.keys()
            self.refuse_untrusted(config, given, training=True)
        return config

    def refuse_untrusted(self, config: ConfigDict, given: Collection[str], training: bool) -> None:
        as_stored = stored_config.as_stored(config)
        trust.refuse_untrusted(self.stored()["id"], as_stored, self.path, given, training)

    def has_trained(self) -> bool:
        """A run whose gradient was always zero can be begun again with other settings."""
        if not (self.config_file.exists() and (steps := self.checkpoints.steps())):
            return False
        if steps != [0] or self.stored()["config"]["warm_start"]["steps"]:
            return True
        return any(line.get("grad_norm") != 0 for line in read_lines(backups.sound(self.metrics)))

    def can_resume(self, config: ConfigDict, changed_inputs: Sequence[str]) -> bool:
        """True if the folder holds this run, and False if it holds no work. Refuses any other."""
        if not (self.config_file.exists() or backups.spare_of(self.config_file).exists()):
            if any(not path.name.startswith(".") for path in entries(self.location)):
                raise UserError(
                    f"{self.location} is not empty, and has no config.json. Use a new folder."
                )
            return False
        stored = self.stored()
        if not self.checkpoints.steps():
            if read_lines(self.metrics):
                raise UserError(
                    f"{self.location} cannot resume: checkpoints/ is missing or empty. "
                    "Put it back, or use a new folder."
                )
            return False
        # A corpus whose files are known is compared by them, so it may move.
        free = {"data.corpus"} if self.inputs().corpus and config.data.corpus else set()
        changed = [
            f"{key} was {before!r} and is now {now!r}"
            for key, (before, now) in stored_config.differences(stored["config"], config).items()
            if not (stored_config.may_change(key) or key in free)
        ]
        if (changed := [*changed, *changed_inputs]) and self.has_trained():
            raise UserError(
                f"Cannot resume {self.location}: {'; '.join(changed)}. "
                "Give the same settings again, or use a new folder."
            )
        return not changed

    def clear(self) -> None:
        """Removes what a run left that stopped before it had trained anything."""
        self.checkpoints.clear()
        self.teacher_weights.clear()
        for name in ("model", "tensorboard", "teacher_copy"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        (self.path / diagnosis.FILE).unlink(missing_ok=True)
        self.forget_after(-1)

    def store(self, config: ConfigDict, inputs: Inputs) -> None:
        as_stored, own = stored_config.as_stored(config), without_secrets(self._own)
        stored = {"format": migration.FORMAT, **own, "config": relative_to(as_stored, self.path)}
        trust.remember(own["id"], as_stored, self.path)
        write_text(self.config_file, json.dumps(stored | {"inputs": vars(inputs)}, indent=2) + "\n")
        backups.back_up(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._storage.locked():
            self.fetch_logs()
            self._storage.fetch("set_aside/*/*.jsonl")
            if self.config_file.exists():
                self._migrate()
                if self.checkpoints.steps():
                    backups.mend(self.path)
            yield

    def _migrate(self) -> None:
        """Only a trainer rewrites a folder. Whoever else reads it changes nothing."""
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
        lost = {log: text for log, text in later.items() if text} | {
            f: f.read_bytes() for f in files
        }
        backups.set_aside(self.path, lost)
        for log, lines in logs.items():
            write_lines(log, [line for line in lines if line["step"] <= step])
        for file in files:
            file.unlink()
        backups.back_up(self.path)
