"""The forms in which model families write tool calls, and the tags of their thoughts.

To add a family, write one file that defines a `Form`, and list it here. A model gets the first
form that can read back what its chat template writes.
"""

from jaxagents.text.forms.bare_json import BARE_JSON
from jaxagents.text.forms.gemma import GEMMA, GEMMA_THOUGHT
from jaxagents.text.forms.harmony import HARMONY, HARMONY_THOUGHT
from jaxagents.text.forms.hermes import HERMES
from jaxagents.text.forms.mistral import MISTRAL, MISTRAL_THOUGHT
from jaxagents.text.forms.parameter_tags import PARAMETER_TAGS
from jaxagents.text.thoughts import THINK

FORMS = (HERMES, PARAMETER_TAGS, MISTRAL, GEMMA, HARMONY, BARE_JSON)
KNOWN_TAGS = (THINK, MISTRAL_THOUGHT, GEMMA_THOUGHT, HARMONY_THOUGHT)
