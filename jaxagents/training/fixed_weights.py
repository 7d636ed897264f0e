"""The weights that never change in a run: an adapter's base, the KL reference and the teacher."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxagents.assembly.method import Method
from jaxagents.assembly.models import Models
from jaxagents.assembly.teacher import Score
from jaxagents.config.roles import START, TEACHER, WeightsName
from jaxagents.credit.rules import Batch
from jaxagents.credit.table import Target
from jaxagents.learning.learner import Learner, Reference
from jaxagents.models.decoder import Params
from jaxagents.types.tree import Call


class FixedWeights:
    """Keeps what a run needs of its starting weights, and scores calls with those or a teacher's.

    Attributes:
        bases: Under LoRA, each model's whole weights by the model's key.
        teacher: Gives the teacher's log-probs. With no other teacher, they are those of step 0.
    """

    def __init__(
        self,
        method: Method,
        models: Models,
        learners: Mapping[WeightsName, Learner],
        starts: Mapping[str, Params],
        teacher: Score | None,
    ) -> None:
        self._method, self._anchor = method, models.config.loss.anchor
        self._learners = {name.model: learners[name] for m in models.values() for name in m.trained}
        self.bases = dict(starts) if models.main.lora else {}
        self.teacher: Score = teacher or self._score_by_start
        self._start_scorers = {}
        if START in method.needs or models.config.teacher.source == START:
            for key, learner in self._learners.items():
                weights = self.bases.get(key) or models[key].frozen(starts[key])
                self._start_scorers[key] = learner.scorer(weights)

    def kl_references(self, batch: Batch, targets: Sequence[Target]) -> Mapping[str, Reference]:
        """Returns each model's KL reference by the model's key. A teacher scores no call twice."""
        if self._anchor == START:
            return self._start_scorers
        if TEACHER not in self._method.needs:
            return {}
        students = self._method.students()
        calls = (target.call for target in targets if _model_of(target.call) in students)
        unscored = [call for call in calls if call not in batch.teacher]
        log_probs = {**batch.teacher, **self.teacher(unscored)}
        return dict.fromkeys(students, log_probs)

    def _score_by_start(self, calls: Sequence[Call]) -> dict[Call, np.ndarray]:
        scores: dict[Call, np.ndarray] = {}
        for key, scorer in self._start_scorers.items():
            scores |= self._learners[key].score(scorer, [c for c in calls if _model_of(c) == key])
        return scores


def _model_of(call: Call) -> str:
    return WeightsName(call.weights).model
