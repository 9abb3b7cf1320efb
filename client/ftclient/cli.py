"""ftctl: talk to a cluster, and look after it."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer
from google.protobuf.message import Message as ProtoMessage

from ftclient import Client, ClusterStatus, Error, FinishReason, Message, Prompt, Settings
from ftclient.answer import Answer
from ftclient.bench import bench
from ftclient.connection import DEFAULT_ADDRESS
from ftclient.conversation import Conversation, converse_in_pipe
from ftclient.terminal import plain_line, valid_text
from ftcluster.commands import Version
from ftcluster.errors import UserError, exit_on_user_error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_UINT32 = (1 << 32) - 1
_STATUS_TIMEOUT_S = 10
System = Annotated[str | None, typer.Option(help="A system message to start with.")]
MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, max=_UINT32, help="The longest answer, in tokens.")
]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's.")]
TopK = Annotated[int | None, typer.Option(min=0, max=_UINT32, help="Draw from this many tokens.")]
TopP = Annotated[float | None, typer.Option(help="Draw from this share of the probability.")]
Seed = Annotated[int | None, typer.Option(min=0, max=(1 << 64) - 1, help="Repeats the draws.")]


@app.callback()
def connect(
    context: typer.Context,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT,...",
            help=f"The coordinator, and any standby. Default: FT_ADDRESS, or {DEFAULT_ADDRESS}.",
        ),
    ] = None,
    tls_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use TLS, and trust this authority.")
    ] = None,
    version: Version = False,
) -> None:
    """Talk to a cluster, and look after it.

    Secrets come from the environment: FT_API_KEY, and FT_CLUSTER_TOKEN for drain.
    """
    context.obj = {"address": address, "tls_ca": tls_ca}


def open_client(context: typer.Context, timeout_s: float | None = None) -> Client:
    return context.with_resource(Client(**context.obj, timeout_s=timeout_s))


@app.command()
def generate(
    context: typer.Context,
    prompt: Annotated[str, typer.Argument(help="The text, or - for standard input.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text.")] = None,
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer in JSON that meets this schema.")
    ] = None,
    regex: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Answer with text that matches this.")
    ] = None,
    grammar: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer in this Lark grammar.")
    ] = None,
    choice: Annotated[
        list[str] | None, typer.Option(help="One of the answers allowed. Repeat it for each.")
    ] = None,
) -> None:
    """Stream the answer to one prompt."""
    from ftclient.constraint_files import read_schema, read_text  # no other command needs it

    if raw and system:
        raise UserError("--system needs the chat template: leave out --raw")
    constraints = sum(each is not None for each in (json_schema, regex, grammar, choice))
    if constraints > 1:
        raise UserError("give only one of --json-schema, --regex, --grammar and --choice")
    settings = Settings(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=list(map(valid_text, stop or ())),
        json_schema=read_schema(json_schema) if json_schema else None,
        regex=None if regex is None else valid_text(regex),
        grammar=read_text(grammar) if grammar else None,
        choices=list(map(valid_text, choice)) if choice else None,
    )
    client = open_client(context)
    text = sys.stdin.buffer.read().decode(errors="replace") if prompt == "-" else valid_text(prompt)
    asked: Prompt = text
    if system or (text and not raw and client.model().has_chat_template):
        asked = [*_opening(system), Message(role="user", content=text)]
    # A program will parse a constrained answer, and an escape could break its form.
    answer = Answer(verbatim=bool(constraints) and not sys.stdout.isatty())
    answer.stream(client, asked, settings)
    if constraints and answer.finish == FinishReason.FINISH_REASON_LENGTH:
        print(f"ftctl: {answer.why_cut_off(max_new_tokens)}", file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def chat(
    context: typer.Context,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
) -> None:
    """Hold a conversation. From a pipe, each line is a turn."""
    client = open_client(context)
    if not (model := client.model()).has_chat_template:
        raise UserError(f"{model.name} has no chat template: use `ftctl generate`")
    settings = Settings(
        max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    conversation = Conversation(client, _opening(system), settings)
    if sys.stdin.isatty():
        from ftclient import editor  # importing prompt_toolkit would slow every other command

        editor.converse(conversation, model.name)
    else:
        converse_in_pipe(conversation)


def _opening(system: str | None) -> list[Message]:
    return [Message(role="system", content=valid_text(system))] if system else []


@app.command()
def status(
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat until Ctrl-C.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="First wait until it is ready.")] = False,
) -> None:
    """Show the pipeline, its load and its recent events."""
    client = open_client(context, _STATUS_TIMEOUT_S)
    if wait:
        _wait_until_ready(client)
    if as_json:
        print(json.dumps(_fields(client.status())), flush=True)
        while watch:
            time.sleep(1)
            print(json.dumps(_fields(_poll(client))), flush=True)
        return
    from ftclient import display  # importing rich would slow the start of every other command

    if watch:
        display.watch(client.status(), lambda: _poll(client))
    else:
        display.show(client.status())


def _poll(client: Client) -> ClusterStatus:
    """A coordinator that is starting or restarting counts as a cluster that is not ready."""
    try:
        return client.status()
    except Error as error:
        if error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise
        return ClusterStatus(reason=str(error))


def _wait_until_ready(client: Client) -> None:
    reason = None
    while not (current := _poll(client)).ready:
        if reason != current.reason:
            reason = current.reason
            print(f"waiting: {plain_line(reason)}", file=sys.stderr, flush=True)
        time.sleep(0.2)


def _fields(message: ProtoMessage) -> dict[str, Any]:
    """Unlike protobuf's own JSON, this has every field, and 64-bit counters as numbers."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        elif field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            value = known.name if known else value
        elif field.message_type:
            value = list(map(_fields, value)) if field.is_repeated else _fields(value)
        fields[field.name] = value
    return fields


@app.command()
def drain(
    context: typer.Context,
    worker: Annotated[str, typer.Argument(help="Its name, as status shows it.")],
) -> None:
    """Take a worker out with no failed request."""
    open_client(context).drain(valid_text(worker))
    print(f"{plain_line(valid_text(worker))} is out of the cluster")


app.command()(bench)


def main() -> None:
    with exit_on_user_error("ftctl"):
        try:
            app(prog_name="ftctl")
        except UserError as error:
            raise UserError(plain_line(" ".join(str(error).split()))) from None
