"""A command line that was written for `vllm serve` either works or is refused with the name of the flag."""

import json
import shlex

import httpx
import pytest
from servers import running_server
from tiny import NEW_KINDS, make_head, make_target

from drafthead.heads import UserError
from drafthead.heads.formats.checkpoint import load_head, save_head
from drafthead.heads.formats.engines import ServedModel, serving_command
from drafthead.heads.formats.export import export_head
from drafthead.serve.http import cli
from drafthead.serve.http.vllm_flags import apply_vllm_flags, check_speculative_config
from drafthead.serve.options import engine_arguments

EAGLE_LINE = (
    "MODEL --quantization fp8 --trust-remote-code --swap-space 16 --disable-log-requests --tensor-parallel-size 1 "
    "--distributed-executor-backend mp --dtype float16 --no-enable-chunked-prefill --max-num-seqs 300 "
    "--max-num-batched-tokens 131072 --gpu-memory-utilization 0.8 --enforce-eager --speculative_config "
    """'{"method": "eagle3", "model": "HEAD", "num_speculative_tokens": 2, "draft_tensor_parallel_size": 1, """
    """"dtype": "float16"}'"""
)
NGRAM_LINE = (
    '--model MODEL --served-model-name base --max_model_len 1000 --speculative_model "[ngram]" '
    "--num_speculative_tokens 4 --ngram_prompt_lookup_max 1"
)
REPEATS = {"prompt": "ab", "max_tokens": 20, "temperature": 0, "logit_bias": {"70": 100}}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with_underscores")
    save_head(make_head(), folder / "head")
    return {"MODEL": make_target(folder / "model", max_position_embeddings=1024), "HEAD": str(folder / "head")}


def split(line, paths):
    return [word.replace("MODEL", paths["MODEL"]).replace("HEAD", paths["HEAD"]) for word in shlex.split(line)]


def translated(arguments):
    args = cli.build_parser().parse_args(arguments)
    apply_vllm_flags(args)
    return {key: value for key, value in engine_arguments(args).items() if value is not None}


@pytest.mark.slow
def test_an_eagle_command_line_starts(paths):
    with running_server(*split(EAGLE_LINE, paths)) as server:
        reply = httpx.post(f"{server.url}/v1/completions", json=REPEATS, timeout=60).json()
        assert (reply["model"], reply["usage"]["completion_tokens"]) == (paths["MODEL"], 20)
        metrics = server.metrics()
        assert metrics["spec_decode_num_draft_tokens_total"] == 2 * metrics["spec_decode_num_drafts_total"] > 0


@pytest.mark.slow
def test_an_older_ngram_command_line_starts(paths):
    extra = ["--api-key", "key", "--public-metrics", "--disable-log-stats", "--log-interval", "0.1"]
    with running_server(*split(NGRAM_LINE, paths), *extra, "--uvicorn-log-level", "info") as server:
        with httpx.Client(base_url=server.url, headers={"authorization": "Bearer key"}, timeout=60) as client:
            assert client.post("/v1/completions", json=REPEATS).json()["usage"]["completion_tokens"] == 20
            (card,) = client.get("/v1/models").json()["data"]
        assert (card["id"], card["root"], card["max_model_len"]) == ("base", paths["MODEL"], 1000)
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        metrics = server.metrics(key="wrong")
        assert metrics["spec_decode_num_draft_tokens_total"] == 4 * metrics["spec_decode_num_drafts_total"] > 0
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "INFO:" in server.log.read_text()  # This shows that uvicorn's log level was lowered.
        assert "tok/s" not in server.log.read_text()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MODEL", {}),
        ("MODEL --max-model-len 32k", {"max_model_len": 32_000}),
        ("MODEL --max_model_len=32K", {"max_model_len": 32_768}),
        ("MODEL --max-num-batched-tokens 2.3k", {"max_num_batched_tokens": 2300}),
        ("MODEL --max-model-len -1 --no_enforce_eager", {"enforce_eager": False}),
        ("MODEL --chat_template={{a_b.c}}", {"chat_template": "{{a_b.c}}"}),
        ("MODEL --speculative-config.method ngram -sc.prompt_lookup_max=3", {"lookup": True, "prompt_lookup_max": 3}),
        ("""MODEL -sc '{"method": "ngram"}' --speculative_config.tree-nodes 5""", {"lookup": True, "tree_nodes": 5}),
        ("MODEL --speculative-model [ngram] --ngram-prompt-lookup-min 2", {"lookup": True, "prompt_lookup_min": 2}),
        ("MODEL --speculative-model HEAD", {"head": "HEAD"}),
        ("MODEL --spec-model HEAD --spec-tokens 31", {"head": "HEAD", "num_speculative_tokens": 16}),
        ("MODEL --language-model-only --limit-mm-per-prompt.image 0 -cc.cudagraph_mode=NONE", {}),
        ("MODEL --generation-config vllm --structured-outputs-config.backend xgrammar", {"generation_config": "vllm"}),
        ("MODEL --hf-overrides.a.b 4 --hf_overrides.a.c=yarn", {"hf_overrides": {"a": {"b": 4, "c": "yarn"}}}),
        ("""MODEL --rope-scaling '{"factor": 4}'""", {"hf_overrides": {"rope_scaling": {"factor": 4}}}),
        ("MODEL --draft-model MODEL", {"draft_model": "MODEL"}),
    ],
)  # fmt: skip
def test_spellings_translate(paths, line, expected):
    expected = {key: paths.get(str(value), value) for key, value in expected.items()}
    assert translated(split(line, paths)) == {"target": paths["MODEL"]} | expected


def test_the_positional_name_is_a_head_or_a_model_by_what_it_holds(paths, tmp_path):
    assert translated([paths["HEAD"]]) == {"head": paths["HEAD"]}
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": paths["MODEL"]}))
    for model in (str(adapter), make_target(tmp_path / "one-layer", num_hidden_layers=1)):
        assert translated([model]) == {"target": model}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tensor-parallel-size", "2"], "--tensor-parallel-size is supported only as 1"),
        (["--tensor_parallel_size=2"], "--tensor-parallel-size is supported only as 1"),
        (["--speculative-config.method", "suffix"], "method suffix"),
        (["--speculative-config.method"], "needs a value"),
        (["--speculative-model", "a", "-sc.model", "b"], "Drop one"),
        (["--shutdown-timeout", "-1"], "--shutdown-timeout must be"),
        (["--enable-lora"], "--enable-lora is not supported"),
        (["--speculative-config", '{"method": "mtp"}'], "type is eagle3"),
        (["--speculative-config", '{"disable_by_batch_size": 4}'], "disable_by_batch_size"),
        (["--speculative-config", '{"method": "medusa"}'], "type is eagle3"),
        (["--speculative-config", '{"dtype": "float16"}'], "dtype is float16"),
        (["--speculative-config", '{"num_speculative_tokens": 2}', "--num-speculative-tokens", "3"], "Drop one"),
        (["--speculative-config", '{"method": "dflash"}'], "type is eagle3"),
        (["--hf-overrides", "{}", "--hf-overrides.a", "1"], "both as JSON and key by key"),
        (["--structured-outputs-config.disable_any_whitespace", "true"], "set it in each request"),
        (["--lora-modules", "a=b", "c=d"], "Name just one"),
        (["--api-key", ""], "empty"),
        (["--record", ""], "--record must be the path of a folder"),
        (["--record-max-size", "1k"], "--record-max-size must be an integer of at least 4096"),
    ],
)
def test_unsupported_options_are_refused_by_name(trained, arguments, cause):
    with pytest.raises(UserError, match=cause):
        cli.serve(cli.parse_command([str(trained().head_path), "--port", "0", *arguments]))


@pytest.mark.parametrize("head_type", NEW_KINDS)
def test_the_command_that_export_head_prints_is_accepted(paths, tmp_path, head_type):
    save_head(make_head(head_type), tmp_path / "ours")
    exported = str(tmp_path / "exported")
    command = cli.parse_command(shlex.split(export_head(tmp_path / "ours", "vllm", exported, paths["MODEL"]))[2:])
    assert (command.target, command.head) == (paths["MODEL"], exported)
    check_speculative_config(command.speculative_config, load_head(exported).config.head_type, "float32")
    assert translated([exported]) == {"head": exported}
    assert translated([paths["MODEL"], "-sc.model", exported])["head"] == exported


def test_the_command_for_an_adapter_serves_it_under_its_name(paths, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": paths["MODEL"]}))
    printed = serving_command("vllm", make_head().config, paths["HEAD"], ServedModel(paths["MODEL"], str(tmp_path), 8))
    command = cli.parse_command(shlex.split(printed)[2:])
    assert (command.target, command.server.served_model_name) == (str(tmp_path), ["adapter"])
    with pytest.raises(UserError, match="as its base, and not org/other"):
        cli.parse_command(["--model", "org/other", "--enable-lora", "--lora-modules", f"a={tmp_path}"])


def test_a_vllm_command_line_translates(target, trained):
    head = str(trained().head_path)
    for config, expected in (
        ({"model": head}, {"head": head}),
        ({"model": target}, {"draft_model": target}),
        ({"method": "ngram"}, {"lookup": True}),
    ):
        args = cli.build_parser().parse_args([target, "--speculative-config", json.dumps(config)])
        apply_vllm_flags(args)
        assert engine_arguments(args) == {"target": target, "head": None, "draft_model": None} | expected
