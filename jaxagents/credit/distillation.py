"""On-policy distillation: a teacher scores the student's own tokens (arXiv 2610.23234)."""

import numpy as np

from jaxagents.credit.rules import Batch, Credit, needs
from jaxagents.types.tree import Call


@needs("teacher", reach="tree", reads=())
def teacher(batch: Batch, *, coefficient: float = 0.01) -> dict[Call, Credit]:
    """Gives each token `coefficient * (log p_teacher - log p_old)`, and no outcome.

    At a prefix, the expected gradient is the coefficient times that of the reverse KL.
    """
    return {
        call: Credit(coefficient * (batch.teacher[call] - np.asarray(call.log_probs)))
        for call in batch.calls
    }
