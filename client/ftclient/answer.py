"""An answer, written to the terminal as it arrives."""

import sys
from contextlib import closing
from typing import TextIO

from ftclient.requests import Prompt, Settings
from ftclient.sync import Client
from ftclient.terminal import plain_prose
from ftcluster.v1 import inference_pb2 as pb


class Answer:
    """It keeps what has arrived, however the stream ends."""

    def __init__(self, verbatim: bool = False) -> None:
        self.text = ""
        self.tokens = 0
        self.finish = pb.FINISH_REASON_UNSPECIFIED
        self._verbatim = verbatim
        self._open_line: TextIO | None = None

    def stream(self, client: Client, prompt: Prompt, settings: Settings) -> None:
        """Write the answer to standard output, and any reasoning to standard error."""
        try:
            with closing(client.stream(prompt, **settings)) as responses:
                for response in responses:
                    self.tokens = response.usage.new_tokens
                    for output in response.outputs:
                        self._add(output)
        finally:
            self._end_line()

    def why_cut_off(self, max_new_tokens: int | None) -> str:
        if self.tokens == max_new_tokens:
            return f"the answer was cut off at --max-new-tokens {max_new_tokens}"
        return "the answer was cut off at the end of the context"

    def _add(self, output: pb.Output) -> None:
        self.text += output.text
        self.finish = output.finish_reason
        self._write(sys.stderr, plain_prose(output.reasoning))
        self._write(sys.stdout, output.text if self._verbatim else plain_prose(output.text))

    def _write(self, stream: TextIO, text: str) -> None:
        if text:
            if self._open_line is not stream:
                self._end_line()
            self._open_line = None if text.endswith("\n") else stream
            print(text, end="", file=stream, flush=True)

    def _end_line(self) -> None:
        if self._open_line:
            print(file=self._open_line, flush=True)
            self._open_line = None
