"""Another run's weights as a model: `DIR`, `DIR:STEP` or `DIR:best`, with any `@ROLE` after."""

import re
from pathlib import Path
from typing import NamedTuple

from jaxagents.config.roles import FROZEN, POLICY, model_of, roles_of, trained_weights
from jaxagents.runs.folder import RunFolder
from jaxagents.runs.storage import in_bucket
from jaxagents.support.hub import read_json
from jaxagents.types.errors import UserError, unknown


class Reference(NamedTuple):
    run: str
    step: int | str | None
    role: str

    @classmethod
    def of(cls, name: str) -> "Reference":
        found = re.fullmatch(r"(.+):(\d+|best)(?:@(.+))?", name)
        if not found:
            return cls(name, None, "")
        return cls(found[1], int(found[2]) if found[2].isdecimal() else found[2], found[3] or "")

    def is_run(self) -> bool:
        return in_bucket(self.run) or "format" in read_json(
            Path(self.run).expanduser() / "config.json"
        )

    def weights(self, folder: RunFolder) -> str:
        config = folder.config()
        if not self.role:
            return POLICY if POLICY in trained_weights(config) else FROZEN
        if self.role not in (named := roles_of(config)[1]):
            raise unknown(f"role of {self.run}", self.role, named)
        return named[self.role].weights

    def model_files(self) -> Path:
        folder = RunFolder(self.run)
        folder.step(self.step)
        files = folder.checked_models(folder.config()).get(model_of(self.weights(folder)))
        if files is None:
            raise UserError(f"{self.run} holds no model for {self.role!r}.")
        return files
