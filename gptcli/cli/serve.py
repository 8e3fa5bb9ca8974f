"""`gptcli serve`: check the settings, open the port, load the model, and run the server."""

import gc
import importlib.util
import os
from typing import Annotated

import typer

from gptcli.cli import options, terminal
from gptcli.cli.options import Flags, config_flags, option, valued
from gptcli.errors import InputError, notes


@config_flags(
    model=options.ModelNames,
    **options.ADAPTER,
    seed=valued("N", "For requests that give none. Default: random."),
    **options.HEAL,
    **options.DRAFT,
    **options.ENGINE,
)
def serve(
    flags: Flags,
    host: Annotated[
        str, option("ADDRESS", "Default: 127.0.0.1, which only this machine can reach.", "--host")
    ] = "127.0.0.1",
    port: Annotated[int, option("N", "Default: 8000. 0: any free one.", "--port", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, option("KEY", "Refuse requests without it. Default: $GPTCLI_API_KEY.", "--api-key")
    ] = None,
) -> None:
    """Serve models with OpenAI's API, and a playground for the browser.

    The config's `generate` section, or else the model, gives the settings that a request leaves out.
    Of several models, each is loaded when a request first names it.

    \b
    Examples:
      gptcli serve
      gptcli serve -m openai-community/gpt2 --quantize int8 --set generate.temperature=0.8
      gptcli serve -m runs/bard -m smol.gguf -m ollama:qwen3:0.6b
      GPTCLI_API_KEY=secret gptcli serve -m runs/bard --host 0.0.0.0 --port 8080
    """
    from gptcli.serve.address import is_loopback, listen
    from gptcli.serve.limits import Limits

    names = list(dict.fromkeys(flags.keys["model"] or ()))
    config = flags.config("generate", model=next(iter(names), None))
    settings = config.generate
    if len(names) > 1 and settings.adapter:
        raise InputError("--adapter is for one model. Among several, name the adapter itself: -m ADAPTER.")
    for name, off in {"joint": 1, "beams": 1, "novel": False}.items():
        if getattr(settings, name) != off:
            raise InputError(f"The server cannot honour generate.{name}. Add --set generate.{name}={off}.")
    if settings.max_tokens > Limits.max_tokens:
        raise InputError(f"For the server, generate.max_tokens may be at most {Limits.max_tokens:,}.")
    api_key = _checked_key(api_key)
    if not all(map(importlib.util.find_spec, ["fastapi", "uvicorn"])):
        raise InputError('The server needs FastAPI and uvicorn. In a clone, run: pip install ".[serve]"')

    with listen(host, port) as listener:  # first, since a model can take minutes to fetch
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not is_loopback(address) and api_key is None:
            notes.warning(f"Anyone who can reach {url} can use the model. Guard it with --api-key.")

        from gptcli.api.loaded import LoadedModel
        from gptcli.checkpoint.locating import check_exists
        from gptcli.serve.app import create_app
        from gptcli.serve.models import Models
        from gptcli.serve.server import Server
        from gptcli.serve.service import Service

        def load(name: str | None) -> Service:
            loaded = LoadedModel(settings.model_copy(update={"model": name}))
            return Service(loaded, settings, Limits(sharing=max(len(names), 1)), config.data.control_tokens)

        where = f"The playground is there, and the API at {url}/v1"
        if len(names) > 1:
            for name in names:
                check_exists(name)
            models = Models(names, load, Limits())
        else:
            models = Models.of(service := load(settings.model))
            if service.model.checkpoint.classes:
                where = f"The playground is there, and the classifier at {url}/v1/classify"

        def announce() -> None:
            if flags.as_json:
                served = {"model": models.names[0]} | ({"models": names} if len(names) > 1 else {})
                terminal.result_json({"url": url, "host": address, "port": port} | served)
            else:
                terminal.result(f"Serving {', '.join(models.names)} at {url}")
                terminal.note(f"{where}. Ctrl-C ends it.")

        # Other commands put off collecting garbage. A server collects often, but only what is new.
        gc.freeze()
        gc.set_threshold(2000)
        app = create_app(models, local_name=host if is_loopback(address) else None, api_key=api_key)
        server = Server(app, models, announce)
        server.run([listener])
    raise typer.Exit(128 + server.signal)  # a shell starts `gptcli serve &` with SIGINT ignored


def _checked_key(flag: str | None) -> str | None:
    """The API key, if any. An empty one is refused, as it most likely comes from an unset variable."""
    key = os.environ.get("GPTCLI_API_KEY") if flag is None else flag
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        origin = "GPTCLI_API_KEY" if flag is None else "--api-key"
        raise InputError(f"{origin} should be printable ASCII, not empty, and without spaces at its ends.")
    return key
