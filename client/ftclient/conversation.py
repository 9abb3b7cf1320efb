"""`ftctl generate` and `ftctl chat`: an answer written to the terminal as it arrives."""

import io
import sys
from contextlib import closing
from typing import TextIO, cast

import grpc

from ftclient.connection import Error
from ftclient.requests import Prompt, Settings
from ftclient.sync import Client
from ftclient.terminal import plain_line, plain_prose
from ftcluster.v1.inference_pb2 import Message


def print_answer(client: Client, prompt: Prompt, settings: Settings) -> str:
    """Stream the answer to standard output and any reasoning to standard error, and return it."""
    answer, open_line = "", None

    def write(stream: TextIO, text: str) -> None:
        nonlocal open_line
        if text:
            if open_line not in (None, stream):
                print(file=open_line, flush=True)
            print(plain_prose(text), end="", file=stream, flush=True)
            open_line = None if text.endswith("\n") else stream

    try:
        with closing(client.stream(prompt, **settings)) as responses:
            for response in responses:
                for output in response.outputs:
                    write(sys.stderr, output.reasoning)
                    write(sys.stdout, output.text)
                    answer += output.text
    finally:
        if open_line:
            print(file=open_line, flush=True)
    return answer


def converse(client: Client, opening: list[Message], settings: Settings) -> None:
    """Answer each line of standard input in turn, remembering the turns before it."""
    interactive = sys.stdin.isatty()
    cast(io.TextIOWrapper, sys.stdin).reconfigure(errors="replace")
    if interactive:
        import readline  # noqa: F401 (importing it gives `input` line editing and history)

        print("/clear starts afresh, Ctrl-C cuts an answer short, Ctrl-D leaves.", file=sys.stderr)
    messages = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, Message(role="user", content=line)]
            try:
                answer = print_answer(client, asked, settings)
                messages = [*asked, Message(role="assistant", content=answer)]
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except Error as error:
                if not interactive or error.code == grpc.StatusCode.UNAUTHENTICATED:
                    raise
                print(f"error: {plain_line(str(error))}", file=sys.stderr)


def valid_text(text: str) -> str:
    """Python keeps undecodable bytes from the shell as surrogates, which protobuf refuses."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
