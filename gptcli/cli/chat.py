"""The chat in the terminal: its input line, and the commands that begin with a slash."""

import re
import sys
from collections.abc import Callable

from gptcli.api.loaded import LoadedModel
from gptcli.cli import terminal
from gptcli.cli.generate_display import Events, print_samples
from gptcli.config.schema import ControlTokens, SamplingConfig
from gptcli.errors import InputError
from gptcli.generation.conversation import Conversation

HELP = """\
/retry         Answer the last message again.
/clear         Forget the conversation, but not the system message.
/system TEXT   Set the system message. Alone, it shows it; `none` removes it.
/help          Show this.
/exit          End the chat, as Ctrl-D does.
//TEXT         Send a message that begins with a slash.

Enter sends, and Alt-Enter starts a new line. A pasted text is one message.
Up and Down go through your earlier messages, and Ctrl-R searches them.
Ctrl-C cuts an answer short."""

_COMMAND = re.compile(r"/(\w+|\?)(?:\s+(.*))?", re.DOTALL)  # a path such as /etc/hosts is a message


def converse(
    model: LoadedModel, options: SamplingConfig, control_tokens: ControlTokens | None, as_json: bool
) -> None:
    with model.computing("Lower --beams or --joint-width."):
        conversation = Conversation(model.decoder, options, control_tokens)
    read = _line_reader()
    terminal.note("Type a message, or /help. Ctrl-C cuts an answer short, and Ctrl-D ends the chat.")
    while True:
        try:
            text = read().encode(errors="replace").decode()
        except KeyboardInterrupt:
            terminal.note("(Ctrl-D or /exit ends the chat.)")
            continue
        except EOFError:
            return
        try:
            if (answer := _respond(text, conversation)) is None:
                return
            print_samples(model.while_computing(iter(answer), options), [""], 1, as_json)
        except KeyboardInterrupt:
            terminal.note("\n(cut short, and left out of the conversation)")
        except InputError as error:  # one bad message need not end the chat
            terminal.error(str(error))


def _respond(text: str, conversation: Conversation) -> Events | None:
    """Carry out a command, or answer a message. Return the answer, if any, or None to end the chat."""
    # The first line of pasted code keeps its indentation.
    text = text.rstrip().lstrip("\n") if "\n" in text.strip() else text.strip()
    if not (command := _COMMAND.fullmatch(text)):
        return conversation.reply(re.sub(r"\A/(?=/\w)", "", text)) if text else ()
    match command.groups():
        case ("exit" | "quit" | "bye", None):
            return None
        case ("help" | "?", None):
            terminal.note(HELP)
        case ("retry", None):
            return conversation.retry()
        case ("clear", None):
            conversation.clear()
            terminal.note("The conversation is forgotten.")
        case ("system", system):
            if system is not None:
                conversation.set_system(None if system == "none" else system)
            shown = conversation.system
            terminal.note("No system message is set." if shown is None else f"System message: {shown}")
        case (name, _):
            is_known = name in ("exit", "quit", "bye", "help", "?", "retry", "clear")
            problem = f"/{name} takes no text" if is_known else f"There is no command /{name}"
            raise InputError(f"{problem}. See /help. To send this as a message, begin it with //.")
    return ()


def _line_reader() -> Callable[[], str]:
    """A function that reads one message. It raises EOFError at Ctrl-D."""
    screen = next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)
    if screen is None:  # nobody would see a prompt or an editor
        return input

    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession[str]("> ", key_bindings=keys, output=create_output(screen)).prompt
