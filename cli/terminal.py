"""Read a person's messages at a terminal, with editing and history. A paste is one message, however many lines."""

import re
import sys
from collections.abc import Iterator

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

HELP = """\
/clear       Start a new conversation
/help        Show this
/bye         Leave; so does Ctrl-D

Enter        Send. A paste is one message, and waits for Enter
Alt-Enter    Start a new line
Up, Ctrl-R   Recall or search earlier messages
Ctrl-C       Stop a reply, or drop what is typed
"""


def read_messages() -> Iterator[str]:
    """Yield each message and each `/clear`, until the person leaves."""
    session: PromptSession[str] = PromptSession(
        "> ",
        prompt_continuation="  ",
        multiline=True,
        history=_history(),
        key_bindings=_keys(),
        output=create_output(always_prefer_tty=True),  # so that `> FILE` gets the replies alone
    )
    print("/help lists the commands and keys, and /bye leaves.", file=sys.stderr)
    while True:
        try:
            typed = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                raise
            continue
        word = typed.strip()
        if word == "/bye":
            return
        if word == "/help":
            print(HELP, file=sys.stderr)
        elif word == "/clear":
            yield word
        elif re.fullmatch(r"/[a-z?]*", word):
            print(f"There is no command {word}. /help lists them.", file=sys.stderr)
        elif word:
            yield typed.strip("\n").rstrip() if "\n" in word else word  # pasted code keeps its first indent


def _keys() -> KeyBindings:
    keys = KeyBindings()
    keys.add("enter", filter=~is_searching)(_send)
    keys.add("escape", "enter")(_new_line)
    return keys


def _send(event: KeyPressEvent) -> None:
    event.current_buffer.validate_and_handle()


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _history() -> History:
    """Return the messages of earlier chats, from a file that only this user can read, if one can be written."""
    try:
        path = platformdirs.user_state_path("precast", ensure_exists=True) / "history"
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
