"""`ftctl chat`, typed into a real pseudo-terminal. Its answers go to a file."""

import os
import pty
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress

import pytest

from ftclient import Client, Error, Message
from ftclient.conversation import Conversation
from ftclient.terminal import plain_prose
from tests.api.support import CONTEXT, environment, ftctl
from tests.support.cluster import BIN, wait_for

CTRL_A, CTRL_C, CTRL_D, ALT, UP = "\x01", "\x03", "\x04", "\x1b", "\x1b[A"
PASTES_ON, PASTE, END_PASTE = b"\x1b[?2004h", "\x1b[200~", "\x1b[201~"


class Terminal:
    def __init__(self, keyboard, answers):
        self.keyboard, self._answers = keyboard, answers
        self.screen, self._seen = b"", 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        with suppress(OSError):  # which is how a terminal says that its program has left
            while data := os.read(self.keyboard, 1 << 16):
                self.screen += data

    def press(self, keys):
        os.write(self.keyboard, keys.encode())

    def wait_for_prompt(self):
        wait_for(lambda: PASTES_ON in self.screen[self._seen :], lambda: self.screen)
        self._seen = len(self.screen)

    def enter(self, keys):
        """The answer that comes before the next prompt."""
        before = len(self.answers)
        self.press(keys)
        self.wait_for_prompt()
        return self.answers[before:]

    @property
    def answers(self):
        return self._answers.read_text(errors="replace")


@contextmanager
def chat(cluster, folder, *flags):
    keyboard, device = pty.openpty()
    modes = termios.tcgetattr(device)
    command = ["setsid", "--ctty", BIN / "ftctl", "chat", *flags]  # so that Ctrl-C is a signal
    variables = environment(cluster, TERM="xterm")
    with (
        (folder / "answers").open("w") as answers,
        subprocess.Popen(
            command, env=variables, stdin=device, stdout=answers, stderr=device
        ) as run,
    ):
        try:
            terminal = Terminal(keyboard, folder / "answers")
            terminal.wait_for_prompt()
            yield terminal
            terminal.press(CTRL_D)
            assert run.wait(60) == 0, terminal.screen
            assert termios.tcgetattr(device) == modes
        finally:
            run.kill()
            os.close(device)
            os.close(keyboard)


def answer(client, *texts, tokens=8):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return client.generate(messages, max_new_tokens=tokens).outputs[0].text


def shown(text):
    return plain_prose(text).removesuffix("\n") + "\n"


def test_lines_are_edited_and_a_paste_is_one_message(cluster, client, tmp_path):
    long = "\n".join(f"line {number}" for number in range(200))
    with chat(cluster, tmp_path, "--max-new-tokens=8") as terminal:
        for keys, message in [
            (f"{PASTE}  one\r\rtwo\r/exit{END_PASTE}\r", "  one\n\ntwo\n/exit"),
            (long.replace("\n", "\r") + "\r", long),  # from a terminal that brackets no paste
            (f"b{ALT}\rc{UP}{CTRL_A}a\r", "ab\nc"),
            ("/usr/bin is what?\r", "/usr/bin is what?"),
        ]:
            assert terminal.enter(keys) == shown(answer(client, message))
            assert terminal.enter("/retry\r") == shown(answer(client, message))
            assert terminal.enter("/clear\r") == ""
        assert b"cut off at --max-new-tokens 8" in terminal.screen

        assert terminal.enter("/help\r") == terminal.enter("/hlep\r") == ""
        assert b"Start a new conversation" in terminal.screen
        assert b"there is no command /hlep" in terminal.screen


def test_ctrl_c_stops_the_answer_and_never_the_chat(cluster, tmp_path):
    with chat(cluster, tmp_path) as terminal:
        terminal.enter(CTRL_C)
        assert terminal.enter(f"never mind{CTRL_C}") == ""
        terminal.press("hello\r")
        wait_for(lambda: terminal.answers)
        assert cluster.status().running == 1
        terminal.press("typed ahead")
        terminal.enter(CTRL_C)
        assert b"[stopped]" in terminal.screen
        assert b"typed ahead" not in terminal.screen.partition(b"[stopped]")[0]
        cluster.wait_clean()


class SmallContext(Client):
    """A client of the shared cluster, which understates its context and notes what it is asked."""

    def model(self):
        model = super().model()
        model.max_context = 200
        return model

    def stream(self, prompt, **settings):
        self.asked = [message.content for message in prompt if message.role != "assistant"]
        self.tokens = len(self.tokenize(prompt)) + settings["max_new_tokens"]
        return super().stream(prompt, **settings)


def test_a_full_context_drops_the_oldest_turns_with_a_notice(cluster, capsys):
    opening = [Message(role="system", content="S")]
    with SmallContext(cluster.address) as client:
        conversation = Conversation(client, opening, {"max_new_tokens": 4})
        sent, kept = [], 0
        for number in range(20):
            sent.append(f"message {number}")
            conversation.take(sent[-1])
            dropped, kept = kept + 1 - len(client.asked[1:]), len(client.asked[1:])
            assert client.asked == ["S", *sent[-kept:]] and client.tokens <= 200
            assert kept >= min(2, len(sent))
            assert ("the context is full" in capsys.readouterr().err) == (dropped > 0)
        assert kept < len(sent)

        with pytest.raises(Error, match="maximum context length"):
            conversation.take("x" * CONTEXT)
        conversation.take("a")
        assert client.asked[-2:] == [sent[-1], "a"]


def test_a_script_from_windows_gets_answers_and_nothing_else(cluster, client):
    script = "\ufeffhello\r\n\r\n/retry\r\n/exit\r\nunread\r\n"
    result = ftctl(cluster, "chat", "--max-new-tokens=8", stdin=script)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == 2 * shown(answer(client, "hello"))
