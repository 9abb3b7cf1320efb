"""`ftctl chat` on a terminal: line editing, pastes and Ctrl-C."""

import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from ftclient.connection import Error
from ftclient.conversation import COMMANDS, Conversation, notice
from ftclient.terminal import plain_line, valid_text

_PASTE_GAP_S = 0.02  # no one types this fast
_keys = KeyBindings()


@_keys.add("enter")
def _send(event: KeyPressEvent) -> None:
    """Not every paste is bracketed. A line break with more text right behind it is part of one."""
    if waiting := event.key_processor.input_queue:
        pasted = waiting[0].key not in (Keys.ControlC, Keys.ControlD)
    else:
        pasted = bool(select.select([sys.stdin], [], [], _PASTE_GAP_S)[0])
    if pasted:
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()


@_keys.add("escape", "enter")
def _begin_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def converse(conversation: Conversation, model: str) -> None:
    notice(f"Chatting with {plain_line(model)}. /help lists the commands, and Ctrl-D leaves.")
    output = create_output(always_prefer_tty=True)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # the terminal's report would look like the rest of a paste
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with create_app_session(output=output), _keys_held():
        session = PromptSession[str](
            [("bold ansicyan", "> ")], multiline=True, prompt_continuation="  ", key_bindings=_keys
        )
        try:
            while True:
                _take(conversation, _read(session))
        except EOFError:
            return


def _read(session: PromptSession[str]) -> str:
    try:
        return valid_text(session.prompt(handle_sigint=False)).rstrip().lstrip("\n")
    except KeyboardInterrupt:
        if not session.default_buffer.text:
            notice("[Ctrl-D or /exit leaves]")
        return ""


def _take(conversation: Conversation, entry: str) -> None:
    if re.fullmatch(r"/[a-z?]+", entry) and entry not in COMMANDS:
        notice(f"[there is no command {entry}: /help lists them]")
        return
    try:
        with _interruptible():
            conversation.take(entry)
    except KeyboardInterrupt:
        notice("[stopped]")
    except Error as error:
        if error.code == grpc.StatusCode.UNAUTHENTICATED:
            raise
        notice(f"error: {plain_line(str(error))}")
    if entry:
        notice("[a new conversation]\n" if entry == "/clear" else "")


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C raises at most once, and only in here, so no run of them can end the chat."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def _keys_held() -> Iterator[None]:
    """What is typed during an answer waits for the next prompt, unseen and uncut."""
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
