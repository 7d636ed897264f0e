"""Lets another run's weights stand where a model's name does."""

import re
from pathlib import Path
from typing import NamedTuple

from jaxagents.config.roles import FROZEN, POLICY, WeightsName, roles_of, trained_weights
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.storage import in_bucket
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError, unknown


class Reference(NamedTuple):
    """Holds the parts of `DIR`, `DIR:STEP` or `DIR:best`, with any `@ROLE` after the step."""

    run: str
    step: int | str | None
    role: str

    @classmethod
    def of(cls, name: str) -> "Reference":
        """Splits a model's name into its parts. It need not be that of a run."""
        parts = re.fullmatch(r"(.+):(\d+|best)(?:@(.+))?", name)
        if not parts:
            return cls(name, None, "")
        return cls(parts[1], int(parts[2]) if parts[2].isdecimal() else parts[2], parts[3] or "")

    def is_run(self) -> bool:
        """Returns whether the name is that of a run folder, and not of a model."""
        config_file = Path(self.run).expanduser() / "config.json"
        return in_bucket(self.run) or "format" in read_json(config_file)

    def weights(self, folder: RunFolder) -> WeightsName:
        """Returns which of the run's weights are meant: the role's, or else the shared ones."""
        config = folder.config()
        if not self.role:
            return POLICY if POLICY in trained_weights(config) else FROZEN
        if self.role not in (named := roles_of(config)[1]):
            raise unknown(f"role of {self.run}", self.role, named)
        return named[self.role].weights

    def model_files(self) -> Path:
        """Returns the run's folder with the config and the tokenizer of those weights."""
        folder = RunFolder(self.run)
        folder.step(self.step)
        files = folder.checked_models(folder.config()).get(self.weights(folder).model)
        if files is None:
            raise UserError(f"{self.run} holds no model for {self.role!r}.")
        return files
