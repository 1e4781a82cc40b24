"""Ways for tests to talk to the server: over loopback, or directly to its app in the test's own process."""

import asyncio
import json
import socket
import threading
import tracemalloc

import httpx
from tiny import make_target, make_tokenizer

from drafthead.base.data.records import Record
from drafthead.serve import Engine
from drafthead.serve.http.app import Server
from drafthead.serve.http.options import ServerOptions
from drafthead.serve.http.worker import Worker

KEY, MODEL = "sesame", "tiny"
HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# This is a valid body for each POST route.
VALID = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
MAX_CHOICES = 4  # An InProcessServer holds this many choices at once, and has no queue beyond them.


def post(server, path, body):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return httpx.post(server.url + path, content=content, headers={"authorization": f"Bearer {KEY}"}, timeout=60)


def open_request(server, body):
    """Send a request to /v1/completions, and return the connection without reading from it."""
    connection, content = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body)
    headers = f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
    return connection


def handler_for(app):
    """Return a handler for httpx.MockTransport that passes each request to this app."""
    transport, one_loop = httpx.ASGITransport(app), threading.Lock()

    async def forward(request):
        response = await transport.handle_async_request(request)
        return httpx.Response(response.status_code, content=await response.aread())

    def handle(request):
        with one_loop:
            return asyncio.run(forward(request))

    return handle


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)


def record_line(number, prompt_tokens=3):
    return Record(f"r{number}", number, [10] * prompt_tokens + [20 + number % 200, 30, 31, 2], prompt_tokens).to_line()


class InProcessServer:
    """A server whose app is called without sockets, so that a test can measure its memory and patch its parts."""

    def __init__(self, folder, added_tokens=(), **engine_options):
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(list(added_tokens))
        target = make_target(folder, tokenizer=tokenizer, max_position_embeddings=1024, num_hidden_layers=1)
        options = {"device": "cpu", "max_num_seqs": MAX_CHOICES, "lookup": False} | engine_options
        self.worker = Worker(lambda: Engine(target, **options), MODEL, 1000)
        self.configure()

    def configure(self, **server_options):
        """Put a new app with these options in front of the same engine."""
        self.server = Server(self.worker, ServerOptions(max_num_queued_reqs=0, **server_options))
        self.app = self.server.app()

    async def call(self, path, body, method="POST", reading=None):
        """Return the status and the answer. If `reading` is an event, the client reads nothing until it is set."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": content})
        return await self.exchange(path, incoming, method, reading)

    async def exchange(self, path, incoming, method="POST", reading=None):
        """Return the status and the answer to a client that sends the ASGI messages in the queue `incoming`."""
        sent = []

        async def send(message):
            if reading is not None and len(sent) > 1:  # Like uvicorn, this buffers one piece of any size.
                await reading.wait()
            sent.append(message)

        scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
        await self.app(scope, incoming.get, send)
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])

    def measure(self, path, body, method="POST"):
        """Return the status, the answer, and the peak of the memory that Python allocated for the request."""
        tracemalloc.start()
        try:
            status, answer = asyncio.run(self.call(path, body, method))
            return status, answer, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
