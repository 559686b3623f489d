"""The chat of `precast run`, in a pseudo-terminal."""

import json
import os
import pty
import select
import subprocess

import pytest
from harness import PRECAST

from precast.runtime import Engine, SamplingParams

PASTE_START, PASTE_END, UP, ALT_ENTER, CTRL_C = "\x1b[200~", "\x1b[201~", "\x1b[A", "\x1b\r", "\x03"
ACCEPTS_PASTE = b"\x1b[?2004h"  # which each prompt starts by asking of the terminal


class Chat:
    def __init__(self, plan, state):
        self._screen, terminal = pty.openpty()
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "XDG_STATE_HOME": str(state)}
        command = [PRECAST, "run", plan, "--json", "--max-tokens", "3", "--threads", "1"]
        self.process = subprocess.Popen(
            command, stdin=terminal, stdout=subprocess.PIPE, stderr=terminal, env=environment
        )
        os.close(terminal)
        self.type("")

    def type(self, keys):
        """Return what is shown until the next prompt."""
        os.write(self._screen, keys.encode())
        shown = b""
        while b">" not in shown.partition(ACCEPTS_PASTE)[2]:
            assert select.select([self._screen], [], [], 60)[0], shown
            shown += os.read(self._screen, 4096)
        return shown.decode()

    def leave(self, keys):
        """Return the exit code, and each reply's prompt length and tokens."""
        os.write(self._screen, keys.encode())
        replies = map(json.loads, self.process.communicate(timeout=60)[0].splitlines())
        os.close(self._screen)
        return self.process.returncode, [(reply["prompt_tokens"], reply["token_ids"]) for reply in replies]


@pytest.fixture
def answer(tiny_plan):
    with Engine(tiny_plan(), threads=1) as engine:

        def reply(text):
            done = engine.chat([{"role": "user", "content": text}], SamplingParams(max_tokens=3, temperature=0))
            return done.prompt_tokens, done.token_ids

        yield reply


def test_a_paste_is_one_message_that_a_later_chat_recalls(tiny_plan, tmp_path, answer):
    pasted = "def f():\n    return 1\n\n/bye\né"
    chat = Chat(tiny_plan(), tmp_path)
    assert "Alt-Enter" in chat.type("/help\r") and "no command /exit" in chat.type("/exit\r")
    chat.type(f"dropped{CTRL_C}")
    chat.type(f"one{ALT_ENTER}two\r")
    chat.type("/clear\r")
    chat.type(PASTE_START + pasted.replace("\n", "\r") + PASTE_END + "\r")
    assert chat.leave("\x04") == (0, [answer("one\ntwo"), answer(pasted)])
    assert (tmp_path / "precast/history").stat().st_mode & 0o077 == 0

    chat = Chat(tiny_plan(), tmp_path)
    chat.type(f"{UP}\r")
    assert chat.leave("/bye\r") == (0, [answer(pasted)])
