"""The forms in which model families write tool calls.

To add a family, write one file that defines a `Form`, and list it here. A model gets the first
form that can read back what its chat template writes.
"""

from jaxagents.text.forms.bare_json import BARE_JSON
from jaxagents.text.forms.hermes import HERMES
from jaxagents.text.forms.mistral import MISTRAL
from jaxagents.text.forms.parameter_tags import PARAMETER_TAGS

FORMS = (HERMES, PARAMETER_TAGS, MISTRAL, BARE_JSON)
