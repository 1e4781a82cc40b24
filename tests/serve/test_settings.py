"""What SamplingParams and EngineOptions accept and refuse, and the flags that are derived from a declaration."""

import argparse
from dataclasses import FrozenInstanceError, fields
from pathlib import Path

import numpy as np
import pytest
import torch

from drafthead.heads import UserError
from drafthead.serve import SamplingParams
from drafthead.serve.options import EngineOptions, add_engine_flags
from drafthead.serve.settings import given_flags


def test_numpy_and_torch_values_are_accepted():
    params = SamplingParams(
        temperature=np.float32(0.5), top_p=1, top_k=np.int64(3), seed=np.uint64(2**63), ignore_eos=np.True_,
        stop={"x"}, stop_token_ids=range(2), logit_bias={np.int32(4): np.float16(1)}, min_tokens=None,
    )  # fmt: skip
    assert (params.temperature, params.top_k, params.stop_strings, params.min_tokens) == (0.5, 3, ("x",), 0)
    options = EngineOptions(
        dtype=torch.half, device=torch.device("cpu"), num_speculative_tokens=np.int8(3), tree_nodes=7, lookup=0,
        taps=np.arange(3), rope_theta=10_000, chat_template=Path("a.jinja"), gpu_memory_utilization=1,
    )  # fmt: skip
    assert (options.dtype, options.num_speculative_tokens, options.lookup) == ("float16", 3, 0)
    assert type(options.num_speculative_tokens) is int


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (SamplingParams, {"temperature": "hot"}, "temperature must be a number from 0 to 100, not 'hot'"),
        (SamplingParams, {"top_p": float("nan")}, "top_p must be a number from 0 to 1, not nan"),
        (SamplingParams, {"top_k": 1.0}, "top_k must be an integer"),
        (SamplingParams, {"max_tokens": True}, "max_tokens must be an integer of at least 1, not True"),
        (SamplingParams, {"max_tokens": 2, "min_tokens": 3}, "min_tokens must be an integer from 0 to 2"),
        (SamplingParams, {"stop": 5}, "stop must be a string or a list of strings"),
        (SamplingParams, {"stop": ["a", ""]}, "none of them empty"),
        (SamplingParams, {"stop_token_ids": 5}, "stop_token_ids must be a list of token ids"),
        (SamplingParams, {"logit_bias": [1]}, "logit_bias must be a mapping"),
        (SamplingParams, {"logit_bias": {1: 101}}, "logit_bias value must be a number from -100 to 100"),
        (EngineOptions, {"lookup": "no"}, "lookup must be True or False"),
        (EngineOptions, {"num_speculative_tokens": "3"}, "num_speculative_tokens must be 'auto' or an integer"),
        (EngineOptions, {"num_speculative_tokens": 4, "tree_nodes": 3}, "tree_nodes.* from 4 to 128"),
        (EngineOptions, {"prompt_lookup_min": 7}, "prompt_lookup_max must be an integer from 7 to 32"),
        (EngineOptions, {"dtype": torch.int8}, "dtype 'int8' is unknown"),
        (EngineOptions, {"kernels": "referense"}, "Did you mean reference"),
    ],
)
def test_a_bad_value_is_refused_by_name(kind, values, message):
    with pytest.raises(UserError, match=message):
        kind(**values)


def test_sampling_params_are_immutable():
    with pytest.raises(FrozenInstanceError):
        SamplingParams().temperature = 1


def test_every_engine_option_has_a_flag_and_only_typed_flags_are_passed_on():
    add_engine_flags(parser := argparse.ArgumentParser())
    shown = parser.format_help()
    assert all(f"--{item.name.replace('_', '-')}" in shown for item in fields(EngineOptions))
    assert "(default: 2048)" in " ".join(shown.split())
    args = parser.parse_args(["-q", "Q8_0", "--no-lookup", "--max-model-len", "32K", "--taps", "1,2"])
    typed = {"quantization": "q8_0", "lookup": False, "max_model_len": 32768, "taps": [1, 2]}
    assert given_flags(args, EngineOptions) == typed
