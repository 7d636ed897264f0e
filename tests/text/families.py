"""Tiny models for chat templates: the published ones, and short ones of ours with their traits."""

import json
from dataclasses import dataclass, field

import jax
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from jaxagents.models.checkpoints.saving import save_weights
from jaxagents.models.decoder import init_params
from jaxagents.models.families import read_architecture

VOCABULARY = 1024
# It joins a full stop to the line break after it, so some tokens straddle the parts of a turn.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Family:
    """The first two tokens begin a text and end a turn."""

    special: tuple[str, ...]
    added: tuple[str, ...] = ()
    thought: str = ""
    """Where the template keeps a thought: in a `field`, `inline` in the content, or nowhere."""
    has_tools: bool = True
    has_results: bool = True
    parallel: bool = True
    thought_field: str = "reasoning_content"
    arguments: dict = field(default_factory=dict)
    """These arguments of the template turn thinking on."""
    forgets_thoughts: bool = False
    """The template drops the thoughts of a tool loop as soon as its answer follows."""
    drops_last_thought: bool = False
    """The template shows a thought only before a call."""


CHATML = ("<|im_start|>", "<|im_end|>")
CALLS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
THINKING = (*CALLS, "<think>", "</think>")
MISTRAL = (
    *("<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[TOOL_CONTENT]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
)
LLAMA = ("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")
HARMONY = Family(
    (
        *("<|startoftext|>", "<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"),
        *("<|constrain|>", "<|call|>"),
    ),
    thought="field",
    parallel=False,
    thought_field="thinking",
    forgets_thoughts=True,
)
GEMMA_4 = Family(
    (
        *("<bos>", "<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|think|>", '<|"|>'),
        *("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>"),
        *("<|tool_response>", "<tool_response|>"),
    ),
    thought="field",
    arguments={"enable_thinking": True},
    drops_last_thought=True,
)

PUBLISHED = {
    "qwen2_5": Family(CHATML, CALLS[:2]),
    "qwen3": Family(CHATML, THINKING, "field"),
    "qwen3_5_think": Family(CHATML, THINKING, "field"),
    "qwen3_coder": Family(CHATML, THINKING),
    "smollm3": Family(CHATML, THINKING, "inline", has_tools=False),
    "llama3_1": Family((*LLAMA, "<|python_tag|>"), parallel=False),
    "mistral_nemo": Family(MISTRAL),
    "mistral_small_3_2": Family(MISTRAL),
    "gemma3": Family(
        ("<bos>", "<end_of_turn>", "<start_of_turn>"), has_tools=False, has_results=False
    ),
    "gemma4": GEMMA_4,
    "gptoss": HARMONY,
}

_LAST_QUESTION = (
    "{% set at = namespace(question=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set at.question = loop.index0 %}{% endif %}{% endfor %}"
)


def _chatml(call, always_thinks):
    """It shows a thought only in the turns after the user's last."""
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        + _LAST_QUESTION
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.index0 > at.question and "
        f"(m.reasoning_content or loop.last or {always_thinks}) %}}"
        "<think>\n{{ m.reasoning_content | default('') | trim }}\n</think>\n\n{% endif %}"
        "{{ m.content | trim }}{% for c in m.tool_calls or [] %}"
        "{{ '\n' if m.content or not loop.first }}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
        f"{{% elif {always_thinks} %}}<think>\n{{% endif %}}{{% endif %}}"
    )


def _mistral(calls, text="{{ m.content }}"):
    """It counts the turns that have no calls, checks ids, and moves the system message."""
    return (
        "{% set turns = messages | rejectattr('role', 'in', ['system', 'tool'])"
        " | rejectattr('tool_calls') | list %}{% for m in turns %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate.') }}"
        "{% endif %}{% endfor %}<s>{{ tools | tojson if tools }}{% for m in messages %}"
        "{% for id in (m.tool_calls or []) | map(attribute='id') if id | length != 9 %}"
        "{{ raise_exception('An id has nine characters.') }}{% endfor %}"
        "{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
        "[TOOL_RESULTS]{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.tool_calls %}" + calls + "</s>"
        "{% elif m.role == 'assistant' %}" + text + "</s>{% endif %}{% endfor %}"
    )


_EACH_CALL = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
)
_THOUGHT = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
_CHANNELS = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}"
    "{{ tools | tojson if tools }}<|end|>{% for m in messages %}"
    "{% if m.role == 'tool' %}"
    "<|start|>{{ messages[loop.index0 - 1].tool_calls[0].function.name }}"
    "<|message|>{{ m.content }}<|end|>"
    "{% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% set ends = loop.last and not add_generation_prompt %}"
    "{% set answers = messages[loop.index0:] | selectattr('role', 'eq', 'assistant')"
    " | rejectattr('tool_calls') | list %}"
    "{{ raise_exception('Not both.') if m.tool_calls and m.thinking and m.content }}"
    "{% if m.thinking and (ends or not answers) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    "<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if ends else '<|end|>' }}{% endif %}{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
_RESULTS_WITHIN_THE_TURN = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "<bos>{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}"
    + _LAST_QUESTION
    + "{% for m in messages %}{% if m.role != 'tool' %}"
    "{% if not (m.role == 'assistant' and loop.previtem.role == 'tool') %}"
    "<|turn>{{ m.role }}\n{% endif %}"
    "{% if m.tool_calls and m.reasoning_content and loop.index0 > at.question %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}"
    "{{ value(c.function.arguments) }}<tool_call|>{% endfor %}"
    "{% set later = messages[loop.index:] %}{% for c in m.tool_calls or [] %}"
    "{% if later[loop.index0] %}<|tool_response>{{ c.function.name }}"
    "{{ value(later[loop.index0].content) }}<tool_response|>{% endif %}{% endfor %}"
    "{{ m.content | trim }}{% if m.tool_calls and loop.last %}<|tool_response>"
    "{% elif m.content or not m.tool_calls %}<turn|>\n{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)
OURS = {
    "channels": (HARMONY, _CHANNELS),
    "results_within_the_turn": (GEMMA_4, _RESULTS_WITHIN_THE_TURN),
    "opens_its_own_thought": (
        Family(CHATML, THINKING, "field"),
        _chatml("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", "false"),
    ),
    "tags_in_an_open_thought": (
        Family(CHATML, THINKING, "field"),
        _chatml(
            "<tool_call>\n<function={{ c.function.name }}>\n"
            "{% for k, v in c.function.arguments | items %}<parameter={{ k }}>\n"
            "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>",
            "true",
        ),
    ),
    "ids_and_other_thought_tags": (
        Family((*MISTRAL, "[THINK]", "[/THINK]"), thought="field"),
        _mistral(_THOUGHT + "{{ m.content }}" + _EACH_CALL, _THOUGHT + "{{ m.content }}"),
    ),
    "a_list_of_calls": (
        Family(MISTRAL),
        _mistral(
            "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
            "{{ ', ' if not loop.last }}{% endfor %}]"
        ),
    ),
    "one_bare_call": (
        Family(LLAMA, parallel=False),
        "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}"
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{% if m.tool_calls %}"
        "{{ raise_exception('One call.') if m.tool_calls[1:] }}"
        "{% set f = m.tool_calls[0].function %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
        "{% else %}{{ m.content | trim }}{% endif %}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n"
        "{% endif %}",
    ),
    "no_tools": (
        Family(CHATML, THINKING, "inline", has_tools=False, has_results=False),
        "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}\n"
        "{{ 'Think in <think> tags. ' if m.role == 'system' }}{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ),
}


def write_model(folder, family, template, text=""):
    """Its merges are learned from the template and `text`. All such models have the same shapes."""
    tokenizer = Tokenizer(models.BPE())
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(SPLIT), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytewise])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 32, initial_alphabet=bytewise.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([template, *[text, "a.\nb.\n\nc\n\n"] * 20], trainer)
    tokenizer.add_special_tokens(list(family.special))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in family.added])
    spare = range(VOCABULARY - tokenizer.get_vocab_size())
    tokenizer.add_special_tokens([f"<|spare_{n}|>" for n in spare])
    tokenizer.save(str(folder / "tokenizer.json"))
    bos, eos = family.special[:2]
    settings = {"bos_token": bos, "eos_token": eos, "chat_template": template}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {
        **{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64},
        **{"intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2},
        **{"vocab_size": VOCABULARY, "max_position_embeddings": 4096},
    }
    (folder / "config.json").write_text(json.dumps(config))
    arch = read_architecture(config)
    save_weights(jax.jit(init_params, static_argnums=0)(arch, jax.random.key(0)), arch, folder)
    return folder
