"""Saving and strictly loading heads."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...base.errors import UserError
from ...base.files import atomic, find_folder, read_json, read_tensors, write_json
from ..config import HeadConfig
from ..modules import Head, Probe, build_head
from ..rotary import ROPE_TYPES, check_rope_values, rotary_table
from .foreign import convert_foreign, foreign_target

WEIGHT_FILES = ("model.safetensors", "medusa_lm_head.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")


def save_head(head: Head, folder: str | Path) -> None:
    """Replaces a head that is there already, but nothing else."""
    _refuse_to_replace_other_files(Path(folder))
    tensors = dict(head.state_dict())
    if head.probe is not None:
        tensors |= {f"probe.{name}": tensor for name, tensor in vars(head.probe).items()}
    with atomic(Path(folder)) as partial:
        write_folder(partial, head.config.to_json(), tensors)
        (partial / "README.md").write_text(_model_card(head.config), encoding="utf-8")


def _refuse_to_replace_other_files(folder: Path) -> None:
    resolved = Path(os.path.realpath(folder.expanduser()))
    if (resolved / "config.json").exists() and read_json(resolved / "config.json").get("format") == "drafthead":
        return
    for name in ("config.json", "model.safetensors", "README.md"):
        if (resolved / name).exists():
            raise UserError(f"{folder} holds a {name} that is not a head's. Save the head in another folder.")


def write_folder(folder: Path, config: dict, tensors: dict[str, Tensor]) -> None:
    write_json(folder / "config.json", config)
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # safetensors makes it private


def load_head(name: str | Path, *, taps: Sequence[int] | None = None, rope_theta: float | None = None) -> Head:
    """Load a head from a folder or the Hub, in drafthead's format or a published one.

    `taps` and `rope_theta` replace the head's own, for checkpoints whose config is not what they were trained with.
    """
    saved = _read_config(name)
    path = _find_weights(name)
    tensors = read_tensors(path)
    try:
        if saved.get("format") == "drafthead":
            config = HeadConfig.from_json(saved)
        else:
            config, tensors = convert_foreign(saved, tensors, taps)
        if taps is not None:
            config = replace(config, taps=list(taps))
        if rope_theta is not None:
            if not rope_theta > 0 or config.head_type == "medusa":
                raise UserError("rope_theta must be positive, and Medusa heads have none.")
            config = replace(config, rope_parameters=config.rope_parameters | {"rope_theta": float(rope_theta)})
        if config.head_type != "medusa":
            _check_rotary(config)
        return assemble(config, tensors)
    except UserError as error:
        raise UserError(f"{name} cannot be loaded: {error}") from error


def _check_rotary(config: HeadConfig) -> None:
    """A type that only other engines run still loads, so that it can be exported."""
    rope = config.rope_parameters
    check_rope_values(rope)
    if rope["rope_type"] in ROPE_TYPES and rope.get("partial_rotary_factor", 1.0) == 1.0:
        rotary_table(rope, config.head_dim, config.max_position_embeddings, length=1)


def recorded_target(name: str | Path) -> str:
    """The target that a head names, without loading its weights."""
    saved = _read_config(name)
    target = saved.get("target") if saved.get("format") == "drafthead" else foreign_target(saved)
    if not target:
        raise UserError(f"{name} does not record its target. Name it with --target MODEL.")
    return str(target)


def assemble(config: HeadConfig, tensors: dict[str, Tensor]) -> Head:
    with torch.device("meta"):
        head = build_head(config)
    expected = head.state_dict()
    probe_names = [f"probe.{item.name}" for item in fields(Probe)]
    has_probe = any(name in tensors for name in probe_names)
    problems = _mismatches(tensors, expected, also_expected=probe_names if has_probe else [])
    if problems:
        more = f" (and {len(problems) - 4} more)" if len(problems) > 4 else ""
        raise UserError(f"{'; '.join(problems[:4])}{more}. The weights do not match config.json; get a fresh copy.")
    head.load_state_dict({name: tensors[name] for name in expected}, assign=True)
    ids = head.token_ids
    if ids is not None and (ids.min() < 0 or (config.vocab_size is not None and ids.max() >= config.vocab_size)):
        raise UserError(f"its draft vocabulary maps to ids outside the target's {config.vocab_size} tokens.")
    if has_probe:
        head.probe = Probe(*(tensors[name] for name in probe_names))
    return head.eval().requires_grad_(False)


def _mismatches(tensors: dict[str, Tensor], expected: dict[str, Tensor], also_expected: list[str]) -> list[str]:
    names = {*expected, *also_expected}
    problems = [f"tensor {name} is missing" for name in sorted(names - tensors.keys())]
    problems += [f"tensor {name} is unknown" for name in sorted(tensors.keys() - names)]
    for name, like in expected.items():
        tensor = tensors.get(name, like)
        if tensor.shape != like.shape:
            problems.append(f"tensor {name} has shape {list(tensor.shape)} instead of {list(like.shape)}")
        elif tensor.is_floating_point() != like.is_floating_point():
            problems.append(f"tensor {name} has type {tensor.dtype}")
    return problems


def _read_config(name: str | Path) -> dict:
    folder = find_folder(name, ["config.json"])
    if not (folder / "config.json").exists() and (folder / "head/config.json").exists():
        raise UserError(f"{name} is a training run. Its head is {folder / 'head'}.")
    return read_json(folder / "config.json")


def _find_weights(name: str | Path) -> Path:
    for file in WEIGHT_FILES:
        if (path := find_folder(name, [file]) / file).exists():
            return path
    raise UserError(f"{name} has no weights: none of {', '.join(WEIGHT_FILES)}. Copy or export the head again.")


def _model_card(config: HeadConfig) -> str:
    acceptance = "not measured" if config.acceptance_length is None else f"{config.acceptance_length:.2f}"
    return f"""---
library_name: drafthead
tags: [speculative-decoding, {config.head_type}]
---

# Draft head ({config.head_type})

It speeds up this model without changing its output:

    {shlex.quote(" ".join((config.target or "unknown").splitlines()))}

Held-out mean acceptance length, with a chain of 3 and no lookup: {acceptance}.

From this folder:

    serve-head .
    eval-head .
    export-head . --format vllm --output ../head-vllm
"""
