"""On-policy distillation: a teacher scores the student's own tokens (arXiv 2610.23234)."""

import numpy as np

from jaxagents.credit.rules import Batch, Credit, episodes_with, needs
from jaxagents.tree import Call


@needs("teacher")
def teacher(batch: Batch, *, coefficient: float = 0.01) -> dict[Call, Credit]:
    """Each token gets `coefficient * (log p_teacher - log p_old)`, and no outcome.

    At a prefix, the expected gradient is the coefficient times that of the reverse KL.
    """
    calls = [call for tree in batch.trees for call in episodes_with(tree) if batch.wants(call)]
    return {
        call: Credit(coefficient * (log_probs - np.asarray(call.log_probs)))
        for call, log_probs in batch.models.teacher(calls).items()
    }
