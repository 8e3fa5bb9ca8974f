"""URLs of data. They may hold a password or a signature, which must reach the server and nothing else."""

import re
from collections.abc import Iterable
from typing import Self

HIDDEN = "***"
# A password may have a bare / ? or #. What follows its colon is then no port number.
_WEB_URL = re.compile(
    r"(?P<scheme>https?://)(?:(?P<login>[^/?#]*|[^/?#:\[]*:(?!\d*[/?#])[^@]*)@)?"
    r"(?P<place>[^?#]*)(?:\?(?P<query>[^#]*))?(?P<fragment>#(?P<pin>sha256=.*)|#.*)?",
    re.IGNORECASE | re.DOTALL,
)
_HUB_URL = re.compile(r"(.*?)(?:#(commit=\w+))?\Z", re.DOTALL)
# Services give their secrets any name, so the list is of the parameters that are known to hold none.
_PUBLIC_PARAMETER = re.compile(
    r"(alt|dl|download|export|format|gid|inline|output|raw|ref|rev|revision|split|version)=[^;]*"
)


class Url(str):
    """A URL whose text has `***` in place of its secrets, so that printing or storing it gives none away."""

    name: str  # the text, without the pin
    pin: str  # the version to read, as sha256=HEX or commit=HEX. If none is given, the first reading sets it
    address: str  # as it was given, secrets and all, but without the pin
    login: str  # user:password

    def __new__(cls, given: str) -> Self:
        if isinstance(given, cls):
            return given
        if parts := _WEB_URL.fullmatch(given):
            login, pin = parts["login"] or "", parts["pin"] or ""
            address = given.removesuffix(parts["fragment"] or "")
            name = (
                parts["scheme"] + f"{HIDDEN}@" * bool(login) + parts["place"] + _public_query(parts["query"])
            )
        else:
            address, pin = _HUB_URL.findall(given)[0]
            name, login = address, ""
        url = super().__new__(cls, f"{name}#{pin}" if pin else name)
        url.name, url.pin, url.address, url.login = name, pin, address, login
        return url

    @property
    def is_private(self) -> bool:
        return HIDDEN in self.name

    @property
    def has_lost_its_secret(self) -> bool:
        """Whether only `***` is left of its secrets, as in a file that gptcli wrote."""
        return self.is_private and self.address == self.name

    def pinned(self) -> str:
        """The text for a run to store, which names the version that it read."""
        return f"{self.name}#{self.pin}" if self.pin else self.name


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://", "hf://"))


def concealed(location: str) -> str:
    """A URL as a `Url`, and a path as it is."""
    return Url(location) if is_url(location) else location


def without_secrets(message: str, arguments: Iterable[str]) -> str:
    """The message without the secrets of any URL that was given where a path belongs."""
    for parts in filter(None, map(_WEB_URL.search, arguments)):
        if parts["login"]:
            message = message.replace(parts["login"] + "@", HIDDEN + "@")
        if parts["query"]:
            message = message.replace("?" + parts["query"], _public_query(parts["query"]))
    return message


def _public_query(query: str | None) -> str:
    if query is None:
        return ""
    parameters = [parameter for parameter in query.split("&") if parameter]
    public = [parameter for parameter in parameters if _PUBLIC_PARAMETER.fullmatch(parameter)]
    return "?" + "&".join(public + [HIDDEN] * (public != parameters))
