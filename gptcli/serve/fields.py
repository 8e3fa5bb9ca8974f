"""The field types of request bodies: strict objects, valid text, and JSON of any shape."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

_DEEPEST_JSON = 100


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        raise ValueError("should be valid Unicode, but holds half of a surrogate pair") from error
    return text


def plain_json(value: Any) -> Any:
    """Check JSON of any shape, which templates and grammars will walk by recursion."""
    level = [value]
    for _ in range(_DEEPEST_JSON):
        level = [
            item
            for each in level
            if isinstance(each, dict | list)
            for item in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            try:
                text = json.dumps(value, ensure_ascii=False, allow_nan=False)
            except ValueError as error:
                raise ValueError("should hold only finite numbers") from error
            whole_characters(text)
            return value
    raise ValueError(f"should be nested at most {_DEEPEST_JSON} deep")


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def joined(content: Any, kinds: tuple[str, ...]) -> Any:
    """The text of a message whose content may be a list of parts."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") in kinds and type(part.get("text")) is str):
            raise ValueError(f'should be text, or parts such as {{"type": "{kinds[0]}", "text": "..."}}')
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, AfterValidator(whole_characters)]
Tokens = Annotated[int, Field(ge=0)]
JsonObject = Annotated[dict[str, Any], AfterValidator(plain_json)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    # OpenAI's parameters that this server lacks, each with the values that are accepted as no-ops.
    neutral: ClassVar[dict[str, list[Any]]] = {}
    # Fields that are dropped: hints, and those that clients add to an answer and send back.
    ignored: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_values(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and value not in cls.neutral.get(name, ()) and name not in cls.ignored
        }
