"""A JSON schema, a regular expression or a list of choices, as a grammar in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, RunError
from gptcli.generation.schemas import LARGEST_TEXT, CheckedSchema, read_schema

# The only whitespace is an optional space after a comma or a colon. So a weak model cannot run on
# in it, and a model that learned either of the usual one-line spellings can keep to that.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class ConstraintError(RunError):
    """A constraint failed in mid-sample. The fault is the constraint's, and not the model's."""


def grammar_for(options: SamplingConfig) -> tuple[str, str]:
    """The grammar of the options' constraint, and what to call it in an error."""
    if isinstance(path := options.json_schema, str):
        return f"start: {json_rule(read_schema(path), path)}", path
    if options.json_schema is not None:
        return f"start: {json_rule(options.json_schema, 'The JSON schema')}", "The JSON schema"
    if options.regex is not None:
        from llguidance import regex_to_lark

        # As in a JSON schema, \d and \w are ASCII. Else a model could count in any script.
        return f"start: /{regex_to_lark(options.regex, 'dw')}/", "--regex"
    choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in options.choice)
    choices = choices.replace("\x7f", r"\u007f")  # JSON may hold it as it is, and Lark may not
    if len(choices.encode()) > LARGEST_TEXT:
        raise InputError("--choice takes texts of up to 1 MiB in all.")
    return f"start: CHOICE\nCHOICE: {choices}", "--choice"


def json_rule(schema: Any, where: str) -> str:
    """The body of a Lark rule that matches the JSON of a schema: `arguments: {json_rule(...)}`.

    Raises an `InputError` that begins with `where` if the schema cannot be enforced.
    """
    from llguidance import LLMatcher

    def rule() -> str:
        return "%json " + json.dumps(checked.schema | {"x-guidance": _JSON_OPTIONS})

    checked = CheckedSchema(schema, where)
    # Validate before closing the objects, which could hide an overlap between the branches of a `oneOf`.
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule()}")
    if failed or messages:
        raise InputError(f"{where} cannot be enforced: {explain(messages[0])}.")
    checked.require_tags()
    checked.close_objects()
    checked.limit_decimals()
    checked.narrow_formats()
    return rule()


def matches_rule(text: str, rule: str) -> bool:
    """Whether the whole text matches the body of a Lark rule."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), f"start: {rule}", log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def explain(error: str) -> str:
    """One line from an error of llguidance's, without its copy of the grammar."""
    error = re.split(r"\n +\d+ \| |\n<non-verbose/>", error)[0]
    if "oneOf constraints" in error:
        return "the branches of a oneOf may overlap. Use anyOf, or tell them apart by a const"
    if "too many expressions constructed" in error:
        return "it is too complex, with too many repeats or too long a pattern or text"
    if error.startswith("NoExtension"):
        return "no text fits it"
    if "regex parse error" in error:
        return "in a regular expression, " + error.rpartition("\nerror: ")[2].partition("\n")[0]
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    return error.partition("\n")[0][:300].rstrip(".")
