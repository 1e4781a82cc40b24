"""Tiny random targets and heads. All their dimensions differ, so code that confuses two of them fails."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from drafthead.heads.kinds import KINDS
from drafthead.heads.modules import build_head

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
EOS, VOCAB = 2, 263  # 259 tokens, and four rows of padding
SHAPE = {
    "hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 12, "max_position_embeddings": 256, "vocab_size": VOCAB,
}  # fmt: skip
NEW_KINDS = [name for name, kind in KINDS.items() if not kind.is_native]  # those that any target can have
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 6}
BLOCK_HEADS = {  # settings for `make_head`; each name starts with the head's type
    "dflash": {},
    "dflash-sliding-own-embedding": MIXED_LAYERS | {"own_embedding": True},
    "dflash-causal-windows-from-anchor": MIXED_LAYERS | {"causal": True, "window_from_anchor": True},
    "dflash-two-way-from-anchor": MIXED_LAYERS | {"causal": False, "sample_from_anchor": True, "block_size": 4},
    "dspark": {},
    "dspark-draft-vocabulary": {"draft_vocab_size": 101, "sample_from_anchor": False},
    "dspark-two-way-windows-from-anchor": MIXED_LAYERS | {"causal": False, "window_from_anchor": True},
    "dspark-no-markov": {"markov_rank": 0, "confidence_head_with_markov": False},
}


def make_tokenizer(template=CHATML, reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(SPECIAL + alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def make_target(folder, family="llama", seed=0, generation=None, shard="1GB", tokenizer=None, mixing=0.04, **config):
    """Save a random target. `mixing` scales its layers: the lower it is, the more each token follows from the last."""
    torch.manual_seed(seed)
    settings = SHAPE | {"eos_token_id": EOS, "bos_token_id": 0, "tie_word_embeddings": False} | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            sharp = "q_proj" in name or "k_proj" in name or "layers" not in name
            parameter.uniform_(0.6, 1.4) if "norm" in name else parameter.normal_(0, 0.4 if sharp else mixing)
    model.save_pretrained(folder, max_shard_size=shard)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return str(folder)


def make_head(head_type="eagle3", seed=0, **settings):
    """Build a random head, with norms that are not all ones and a draft vocabulary that is not the identity."""
    torch.manual_seed(seed)
    layer = {"intermediate_size": 28, "num_q_heads": 6, "num_kv_heads": 3, "head_dim": 8, "max_position_embeddings": 16}
    block = layer | {"taps": [0, 2], "layer_types": ["full_attention"] * 2, "block_size": 5, "mask_token_id": 260}
    markov = {"markov_rank": 7, "confidence_head": True, "confidence_head_with_markov": True}
    defaults = {
        "eagle3": layer | {"draft_vocab_size": 101, "taps": [0, 1, 2]},
        "eagle": layer,
        "medusa": {"draft_vocab_size": 101, "medusa_depth": 4, "fc_bias": True},
        "dflash": block,
        "dspark": block | markov | {"sample_from_anchor": True},
    }
    sizes = {"hidden_size": SHAPE["hidden_size"], "vocab_size": VOCAB}
    head = build_head(KINDS[head_type].config_class(**sizes | defaults[head_type] | settings))
    with torch.no_grad():
        for name, parameter in head.named_parameters():
            parameter.uniform_(0.5, 1.5) if "norm" in name else parameter.normal_(0, 0.15)
        if head.token_ids is not None:
            head.token_ids.copy_(torch.randperm(VOCAB)[: len(head.token_ids)].sort().values)
    return head.eval().requires_grad_(False)


def random_prompts(count, shortest=1, longest=30, seed=0, vocab=259):
    rng = random.Random(seed)
    return [[rng.randrange(3, vocab) for _ in range(rng.randint(shortest, longest))] for _ in range(count)]


def quick_recipe(target, output, **overrides):
    """Return arguments for `train` with which a run finishes in a second or two."""
    if overrides.get("head_type") in ("dflash", "dspark"):
        overrides = {"head.num_layers": 1, "head.block_size": 4, "train.num_anchors": 12} | overrides
    if overrides.get("head_type") == "dspark":
        overrides = {"head.markov_rank": 32} | overrides
    return {
        "target": target, "output": str(output), "num_samples": 24, "max_steps": 6, "data.max_new_tokens": 16,
        "data.self_prompt_tokens": 6, "data.shard_size": 8, "train.batch_size": 4, "wandb.mode": "disabled",
        "eval.num_prompts": 1, "eval.max_tokens": 6,
    } | overrides  # fmt: skip
