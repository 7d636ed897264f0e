"""Small random checkpoints made by transformers, the tests' independent reference."""

from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxagents.models.checkpoints.loading import load_weights
from jaxagents.models.decoder import Decoder, head_name
from jaxagents.models.families import read_architecture
from jaxagents.models.head import policy_logits
from jaxagents.models.layer import Context
from jaxagents.models.sharding import make_mesh
from jaxagents.models.tree_attention import tree_attention
from jaxagents.models.tree_delta import lay_out, tree_delta
from jaxagents.support.hub import read_json

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<|im_start|>", "<|im_end|>", "<|begin|>"]
MERGES = [("a", "b"), ("Ċ", "Ċ")]
VOCAB = 256 + len(MERGES) + len(CONTROLS) + 2
END = 256 + len(MERGES) + 1

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
}
# Windows are shorter and longer than the tests' pages and tiles, and divide neither.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3 = {
    **{"num_hidden_layers": 3, "head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5},
    **{"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "pad_token_id": None,
}
QWEN3_5 = {
    **{"num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12},
}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The limit is low enough to clamp, and the width is one of MXFP4's groups.
GPT_OSS = {
    **{"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "head_dim": 16},
    **{"sliding_window": 7, "swiglu_limit": 1.5, "max_position_embeddings": 131_072},
}
GEMMA4 = {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"head_dim": 8, "global_head_dim": 16, "sliding_window": 11, "pad_token_id": None},
    **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0},
}
GEMMA4_MOE = GEMMA4 | {
    **{"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    **{"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2},
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
}
QWEN3_5_MOE = QWEN3_5 | MOE | {"num_hidden_layers": 2, "shared_expert_intermediate_size": 24}
NEWER = {
    "gemma3": ("gemma3_text", GEMMA3),
    "mistral": ("mistral", {"sliding_window": 27}),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "rope_parameters": YARN, "pad_token_id": None},
    ),
    "qwen3_moe": ("qwen3_moe", MOE | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5_MOE | {"num_experts": 8}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
}
FAMILIES |= NEWER
VARIANTS = {
    "qwen2_window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3_half_moe": ("qwen3_moe", MOE | {"mlp_only_layers": [0]}),
}


def write_tokenizer(folder, template=CHATML):
    from transformers import PreTrainedTokenizerFast

    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    bpe = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(CONTROLS)
    bpe.add_tokens(["<think>", "</think>"])  # As in Qwen3, these are not marked special.
    PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", bos_token="<|begin|>", chat_template=template
    ).save_pretrained(folder)
    return folder


def write_checkpoint(folder, family, changes=(), **save_options):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, own = (FAMILIES | VARIANTS)[family]
    shape = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": VOCAB + 4,  # Like Qwen's, the head has rows that no token has.
        "max_position_embeddings": 16_384,
        "bos_token_id": END + 1,
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **deepcopy(shape | own | dict(changes)))
    )
    with torch.no_grad():
        # Zero biases and unit scales would hide a tensor that is dropped.
        for name, tensor in model.named_parameters():
            # A recurrent state that fades slowly shows a fault far back.
            tensor.normal_(1.0 if "norm" in name else -3.0 if "A_log" in name else 0.0, 0.2)
            if name.endswith(("router.scale", "expert_scale")):
                tensor += 1
        for name, tensor in model.named_buffers():
            if name.endswith("layer_scalar"):
                tensor.normal_(1.0, 0.2)
    model.save_pretrained(folder, **save_options)
    return write_tokenizer(folder)


def reference_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def load(folder, mesh=None):
    arch = read_architecture(read_json(folder / "config.json"))
    return arch, load_weights(folder, arch, mesh or make_mesh(fsdp=1))


def our_logits(arch, params, ids):
    def forward(params, tokens):
        positions = jnp.arange(len(ids))
        attend = tree_attention(jnp.full_like(tokens, len(ids)), positions, np.gcd(len(ids), 8))
        recur = None
        if arch.delta:
            layout = lay_out([(-1, 0, len(ids))], len(ids), arch.delta.taps)
            recur = tree_delta(arch.delta, mesh, jax.tree.map(lambda x: x[None], layout))
        hidden = Decoder(arch).apply({"params": params}, tokens, positions, Context(attend, recur))
        head, ones, every = params[head_name(arch)], jnp.ones(len(ids)), jnp.full((len(ids), 1), -1)
        return policy_logits(hidden[0], head, ones, every, arch.vocab, cap=arch.logit_cap)

    mesh = params["embed"].sharding.mesh if arch.delta else None
    return np.asarray(jax.jit(forward)(params, jnp.array([ids])))
