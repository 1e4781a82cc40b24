"""A row gets the same tokens in the evaluation and in training as its body gets from the server."""

import functools
import json
import shlex
from types import SimpleNamespace

import httpx
import pytest
import torch
from http_rigs import CHAT, COMPLETIONS, handler_for
from tiny import EOS, make_target, quick_recipe
from tool_styles import TOOLS, WAIT, tokenizer_of

from drafthead.base.data.records import segments
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.serve import Engine, evaluate
from drafthead.serve.evaluation import cli, server_client
from drafthead.serve.evaluation.modes import Decoded
from drafthead.serve.http.app import Server
from drafthead.serve.http.options import ServerOptions
from drafthead.serve.http.recorder import Recorder, RecordStore
from drafthead.serve.http.worker import Worker
from drafthead.train import train
from drafthead.train.data.corpus import Corpus
from drafthead.train.data.endpoint import EndpointGenerator
from drafthead.train.data.examples import REPLY
from drafthead.train.data.shards import open_corpus
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.state.run_folder import RunFolder
from drafthead.train.teacher.engine_model import EngineModel
from drafthead.train.teacher.transformers_model import TeacherModel

URL, CPU, CONTEXT = "http://127.0.0.1:1/v1", torch.device("cpu"), 1024
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
LETTERS = {str(token): 100 for token in range(67, 72)}  # a to e
NO_THINKING = {"enable_thinking": False}
PRIVATE = {"user": "ada@example.org", "cache_salt": "tenant-7", "metadata": {"account": "ada@example.org"}}


def chat(question, *earlier, **fields):
    return {"messages": [*earlier, {"role": "user", "content": question}], "temperature": 0, "max_tokens": 8} | fields


BODIES = [
    chat("schema", response_format=AS_JSON, max_tokens=99, chat_template_kwargs=NO_THINKING, **PRIVATE),
    chat("regex", structured_outputs={"regex": "[0-9]{5}"}, temperature=1.5, seed=-4, reasoning_effort="none"),
    chat("tool", tools=[WAIT], tool_choice={"type": "function", "function": {"name": "wait"}}, max_tokens=14),
    chat("stop", stop=["c", "d", "e"], logit_bias=LETTERS, min_tokens=3, frequency_penalty=2, max_tokens=30),
    chat("penalties", logit_bias=LETTERS, repetition_penalty=1.02, presence_penalty=1.5),
    chat("the model's own sampling", temperature=None, seed=5),
    chat("choices", temperature=2, top_p=0.9, top_k=30, min_p=0.01, seed=1, n=2, max_completion_tokens=5),
    chat("endless", logit_bias={str(EOS): 100}, ignore_eos=True, max_tokens=4),
    chat("again", {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "An example."}),
    {"messages": [{"role": "user", "content": "Go on"}, {"role": "assistant", "content": "12"}], "temperature": 0}
    | {"continue_final_message": True, "structured_outputs": {"regex": "12[a-f]{3}"}, "max_tokens": 8},
    {"prompt": "Once upon", "temperature": 0},
]


def path_of(body):
    return CHAT if "messages" in body else COMPLETIONS


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Send each body to a server that records, and keep the prompt and the reply of each choice."""
    folder = tmp_path_factory.mktemp("served")
    habits = {"eos_token_id": EOS, "temperature": 3.0, "top_k": 9, "repetition_penalty": 1.1}
    target = make_target(
        folder / "target", tokenizer=tokenizer_of("qwen3"), generation=habits, max_position_embeddings=CONTEXT
    )
    worker = Worker(lambda: Engine(target, device="cpu", kv_cache_tokens=2 * CONTEXT), "tiny", 1000)
    worker.recorder = recorder = Recorder(RecordStore(folder / "records", None, ModelSource(target)))
    handle, texts = handler_for(Server(worker, ServerOptions()).app()), []
    for body in BODIES:
        request = httpx.Request("POST", "http://localhost" + path_of(body), json=body | {"return_token_ids": True})
        answer = handle(request).json()
        for choice in answer["choices"]:
            texts.append((answer.get("prompt_token_ids") or choice["prompt_token_ids"], choice["token_ids"]))
    worker.recorder = None
    recorder.close()
    batch = [{"custom_id": str(at), "url": path_of(body), "body": body} for at, body in enumerate(BODIES)]
    rows = write_rows(folder / "batch.jsonl", batch)
    yield SimpleNamespace(target=target, rows=rows, records=folder / "records", texts=texts, handle=handle)
    worker.stop()


@pytest.fixture
def route_to(monkeypatch):
    monkeypatch.setattr(server_client, "CATCH_UP_SECONDS", [0])
    client = httpx.Client
    return lambda handle: monkeypatch.setattr(
        httpx, "Client", functools.partial(client, transport=httpx.MockTransport(handle))
    )


@pytest.fixture
def evaluated(monkeypatch):
    """Collect the prompt and the reply of each turn that goes into a report."""
    texts, as_reply = [], Decoded.as_reply

    def keep(decoded, turn, status):
        texts.append((turn.tokens, decoded.output.token_ids))
        return as_reply(decoded, turn, status)

    monkeypatch.setattr(Decoded, "as_reply", keep)
    return texts


def corpus_for(target, rows, folder, **settings):
    settings = quick_recipe(target, folder, data=rows, **{"data.max_new_tokens": 3, "data.shard_size": 64} | settings)
    return Corpus(load_recipe(None, settings), ModelSource(target), CONTEXT, "engine")


def generated(corpus, generator):
    corpus.write(corpus.missing(), lambda: generator)
    corpus.write_manifest()
    rows = open_corpus(corpus.folder)
    return [(row["tokens"][: (at := row["marks"].index(REPLY))], row["tokens"][at:]) for row in rows]


def test_the_settings_shape_the_servers_replies(served):
    tokenizer = tokenizer_of("qwen3")
    replies = [tokenizer.decode(reply, skip_special_tokens=True) for _, reply in served.texts]
    assert json.loads(replies[0]).keys() == {"ok"} and replies[1].isdigit()
    assert 3 <= len(replies[3]) < 30 and replies[3][-1] in "cde"
    assert replies[6] != replies[7] and served.texts[8][1] == [EOS] * 4


@pytest.mark.slow
def test_the_evaluation_decodes_the_servers_replies_and_proves_them(served, evaluated):
    report = evaluate(served.target, None, served.rows, max_tokens=3, device="cpu")
    assert (report.passed, report.identical) == (True, len(served.texts)), report
    assert evaluated[-len(served.texts) :] == served.texts
    assert "response_format (1)" in report.settings["rows_with_own"]


def test_records_repeat_their_requests_and_name_nobody(served, evaluated):
    evaluate(served.target, None, served.records, max_tokens=3, acceptance_only=True, device="cpu")
    assert sorted(evaluated) == sorted(served.texts)
    stored = "".join(segment.read_text() for segment in segments(served.records))
    assert "response_format" in stored and "ada@" not in stored and "tenant" not in stored


def test_a_server_is_evaluated_with_each_rows_request(served, route_to):
    route_to(served.handle)
    report = evaluate(served.target, None, served.rows, max_tokens=3, server=URL, device="cpu")
    assert (report.passed, report.identical) == (True, len(served.texts)), report
    assert [len(reply.pieces) for reply in report.replies] == [len(reply) for _, reply in served.texts]


@pytest.mark.parametrize("kind", ["engine", "transformers", "endpoint"])
def test_training_generates_the_servers_replies(served, route_to, tmp_path, kind):
    route_to(served.handle)
    corpus, source = (
        corpus_for(served.target, served.rows, tmp_path, **{"data.endpoint": URL}),
        ModelSource(served.target),
    )
    start = {
        "engine": lambda: EngineModel(corpus.recipe, CPU, CONTEXT).generator(),
        "transformers": lambda: TeacherModel.load(source, torch.float32, CPU).generator(source),
        "endpoint": lambda: EndpointGenerator(corpus.recipe, source),
    }
    assert generated(corpus, start[kind]()) == served.texts


def test_a_fault_under_a_rows_settings_is_a_mismatch_that_can_be_replayed(served, monkeypatch, capsys):
    monkeypatch.setattr("drafthead.serve.params.SamplingParams.adjusts_logits", False)  # The engine loses the bias.
    report = evaluate(served.target, None, [BODIES[4]], device="cpu")
    assert report.mismatches == 1
    assert cli.run(shlex.split(report.divergences[0].replay)[1:]) == 1


def test_a_server_that_ignores_the_schema_is_refused(served, route_to, tmp_path):
    def forgetful(request):
        if request.method == "POST":
            body = json.loads(request.content) | {"response_format": None, "structured_outputs": None}
            request = httpx.Request("POST", request.url, json=body)
        return served.handle(request)

    route_to(forgetful)
    refusal = r"batch\.jsonl, line 1 cannot be honoured: .* ignores structured_outputs"
    with pytest.raises(UserError, match=refusal):
        evaluate(served.target, None, served.rows, server=URL, device="cpu")
    corpus = corpus_for(served.target, served.rows, tmp_path, **{"data.endpoint": URL})
    with pytest.raises(UserError, match=refusal):
        generated(corpus, EndpointGenerator(corpus.recipe, ModelSource(served.target)))


@pytest.mark.parametrize(
    "fields",
    [
        {"best_of": 3},
        {"guided_json": SCHEMA},
        {"temperature": "warm"},
        {"top_p": 7},
        {"logit_bias": {"9999": 1}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
        {"tool_choice": {"type": "function", "function": {"name": "absent"}}, "tools": TOOLS},
        {"reasoning_effort": "endless"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_cannot_be_honoured_names_its_row_and_can_be_ignored(served, tmp_path, fields):
    name, rows = next(iter(fields)), write_rows(tmp_path / "rows.jsonl", [chat("fine"), chat("not") | fields])
    refusal = rf"rows\.jsonl, line 2: {name}.*\n.*--ignore-fields {name} .*data\.ignore_fields=\[{name}\]"
    with pytest.raises(UserError, match=refusal):
        evaluate(served.target, None, rows)
    with pytest.raises(UserError, match=refusal):
        corpus_for(served.target, rows, tmp_path / "run")
    assert corpus_for(served.target, rows, tmp_path / "run", **{"data.ignore_fields": [name]}).size == 2


def test_flags_apply_where_a_row_is_silent_or_ignored(served):
    rows = [{"prompt": "a", "ignore_eos": True, "max_tokens": 7}, {"prompt": "a", "min_tokens": 2, "ignore_eos": True}]
    for ignored, lengths in (([], [7, 4]), (["max_tokens"], [4, 4])):
        report = evaluate(served.target, None, rows, 4, acceptance_only=True, ignore_fields=ignored, device="cpu")
        assert [len(reply.pieces) for reply in report.replies] == lengths


def test_a_run_that_began_without_requests_keeps_its_text(served, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", [BODIES[8] | {"best_of": 3}])
    without_settings = write_rows(tmp_path / "bare.jsonl", [{"messages": BODIES[8]["messages"]}])
    old, folder = corpus_for(served.target, without_settings, tmp_path / "run"), RunFolder(tmp_path / "run")
    monkeypatch.setattr(old, "_rules", 3)
    folder.claim(old.recipe, old.key, text_rules=3)
    folder.release()
    resumed = corpus_for(served.target, rows, tmp_path / "run")
    assert (resumed.key, resumed.text_rules) == (old.key, 3)


@pytest.mark.slow
def test_a_run_is_evaluated_with_its_held_out_rows_requests(target, tmp_path):
    rows = [
        {"prompt": f"Row {number}", "structured_outputs": {"regex": "[0-9]{9}"}, "max_tokens": 12}
        for number in range(8)
    ]
    report = train(**quick_recipe(target, tmp_path / "run", data=write_rows(tmp_path / "rows.jsonl", rows))).report
    text = "".join(report.replies[0].pieces)
    assert report.passed and text.isdigit() and len(text) == 9
