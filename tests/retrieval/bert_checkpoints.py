"""Small random BERT checkpoints, written by transformers, and the vectors it gives for them."""

import string

import torch
import transformers

LETTERS = string.ascii_lowercase + string.digits
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", *LETTERS]
VOCABULARY += [f"##{letter}" for letter in LETTERS]


def write_bert(folder, seed=0, width=32, positions=40, architecture="Contriever"):
    torch.manual_seed(seed)
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=width,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=positions,
    )
    model = transformers.BertModel(config)
    with torch.no_grad():
        # Default biases and norm scales would hide a dropped tensor.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "LayerNorm.weight" in name else 0.0, 0.15)
        model.embeddings.word_embeddings.weight.mul_(8)
    model.save_pretrained(folder)
    model.config.architectures = [architecture]
    model.config.save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


def reference_vectors(folder, texts, *, normalize, pooling="mean"):
    model = transformers.BertModel.from_pretrained(folder, dtype=torch.float32).eval()
    limit = model.config.max_position_embeddings
    inputs = transformers.BertTokenizer.from_pretrained(folder)(
        texts, padding=True, truncation=True, max_length=limit, return_tensors="pt"
    )
    with torch.no_grad():
        hidden = model(**inputs).last_hidden_state
    mask = inputs["attention_mask"][..., None]
    pooled = hidden[:, 0] if pooling == "cls" else (hidden * mask).sum(1) / mask.sum(1)
    return (torch.nn.functional.normalize(pooled) if normalize else pooled).numpy()
