"""Detect edits to the model, so that a fast path never stands in for code that it does not implement.

The C++ kernels and the exporters reimplement the stock `Transformer`. There are two checks:

- `find_edit` and `is_customised` notice any change to the code of the forward pass, in its files or at
  run time. They compare code, not results, because no probe shows a window longer than itself or a
  `print`. Comments, docstrings and `Transformer.initialize` do not count.
- `holds` compares results on a small probe. It covers the edits that may or may not matter, such as
  those to architecture.py and lora.py.

With unedited files neither check needs torch or the cache. A checkpoint stores the `current_edits` that it
was trained with, so that `differs_from` can tell when it is loaded under other code.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptcli.model.architecture import Architecture

if TYPE_CHECKING:
    from torch import nn

    from gptcli.model.transformer import Transformer

PROBE_CONTEXT = 2048  # at most; attention's cost grows with its square

_FOLDER = Path(__file__).parent
_STOCK = _FOLDER / "stock.json"  # the fingerprints of the code that the fast paths implement
_FORWARD_PASS = ("attention", "cache", "future", "layers", "positions", "quantized", "transformer")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# A file that is restored while we run may already have been imported with its edit.
_edited_files: set[str] = set()
# Read now, as the next experiment is often written while this one trains.
_SOURCES = {path.stem: path.read_bytes() for path in _FOLDER.glob("*.py") if path.stem in _FORWARD_PASS}


def find_edit() -> str | None:
    """Why the forward pass is not the stock one, as a clause for a message. None if it is."""
    if edited := _find_edited_files().intersection(_FORWARD_PASS):
        return f"gptcli/model/{min(edited)}.py is edited"
    return next(_runtime_patches(), None)


def current_edits() -> dict[str, str]:
    """What is edited in the forward pass: each file with a hash of its code, and each patch with none."""
    stock = json.loads(_STOCK.read_text())
    files = {
        f"{name}.py": _code_digest(source)
        for name, source in sorted(_SOURCES.items())
        if _digest(source) != stock[name]["file"] and _code_digest(source) != stock[name]["code"]
    }
    return files | dict.fromkeys(_runtime_patches(), "")


def differs_from(trained_with: dict[str, str]) -> str | None:
    """How this code differs from that of some earlier `current_edits`, as a clause. None if it does not."""
    now = current_edits()
    # An edited file may have been recorded as the new stock since.
    code = now | {
        f"{name}.py": _code_digest(_SOURCES[name]) for name in _SOURCES if f"{name}.py" in trained_with
    }
    if now.keys() <= trained_with.keys() and trained_with.items() <= code.items():
        return None
    return f"was trained with {_described(trained_with)}, and this is {_described(now)}"


def _described(edits: dict[str, str]) -> str:
    clauses = [f"gptcli/model/{name}, version {code[:8]}" if code else name for name, code in edits.items()]
    return f"edited model code ({'; '.join(clauses)})" if edits else "the stock model code"


def is_customised(module: "Transformer") -> str | None:
    """Why this instance is not the stock module, as a clause for a message. None if it is.

    That covers `find_edit`, subclasses, hooks, replaced layers, methods and settings, and shared
    parameters. LoRA's layers count as stock, and so do frozen parameters and any one rate of dropout.
    """
    return find_edit() or next(_customisations(module), None)


def has_stock_forward(module: "Transformer") -> bool:
    """Whether calling the module is just `logits(hidden(tokens))`, so that a caller may run the two apart."""
    stock = (lambda self, tokens: self.logits(self.hidden(tokens))).__code__
    code = getattr(module.forward, "__code__", None)
    is_same = code is not None and (code.co_code, code.co_names) == (stock.co_code, stock.co_names)
    return is_same and not any(getattr(module, hooks) for hooks in _HOOKS)


def holds(check: str, arch: Architecture, compare: Callable[[Architecture], bool]) -> bool:
    """Whether a fast path gives the module's results, for models like `arch`.

    It does if no file in model/ is edited. Otherwise `compare` decides on a small probe architecture
    (see `build_probe`), and the user's cache remembers the verdict under the name `check`.
    """
    probe = _probe_architecture(arch)
    if any(_runtime_patches()):  # which no hash of the files describes
        return compare(probe)
    if not _find_edited_files():
        return True
    import platformdirs

    builds = [(path.name, path.stat().st_mtime_ns) for path in sorted(_FOLDER.parent.glob("kernels/**/*.so"))]
    key = repr((check, probe, fingerprints(), builds))
    cache = Path(os.environ.get("GPTCLI_CACHE") or platformdirs.user_cache_dir("gptcli"))
    path = cache / "probes" / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError, ValueError):
        return json.loads(path.read_text()) is True
    verdict = bool(compare(probe))
    with suppress(OSError):  # a read-only cache only costs the comparison again
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # private, like all of the cache
        path.touch(0o600)
        path.write_text(json.dumps(verdict))
    return verdict


def build_probe(arch: Architecture, dropout: float = 0.0) -> "Transformer":
    """A module in eval mode with large random weights, so that a small edit changes its results."""
    import torch

    from gptcli.model.transformer import Transformer

    generator = torch.Generator().manual_seed(0)
    module = Transformer(arch, dropout)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            std = parameter.shape[-1] ** -0.5 if name.startswith("blocks.") and parameter.ndim > 1 else 0.3
            parameter.normal_(1.0 if name.endswith("norm.weight") else 0.0, std, generator=generator)
        # Logits in the tens show a soft cap. Small embeddings show a change to the first norm's epsilon.
        (module.embedding if module.head is None else module.head).weight.mul_(8)
        module.embedding.weight[::4] *= 1e-3
    return module.eval()


def fingerprints() -> dict[str, dict[str, str]]:
    """Hashes of each file in model/ and of the code in it. scripts/record_stock_model.py records them."""
    sources = {path.stem: path.read_bytes() for path in sorted(_FOLDER.glob("*.py"))}
    return {
        name: {"file": _digest(source), "code": _code_digest(source)}
        for name, source in sources.items()
        if name not in ("__init__", "edits")
    }


def _probe_architecture(arch: Architecture) -> Architecture:
    """Narrow, but with all the layers and switches, since an edit may apply to some of them only."""
    kv_heads = min(arch.kv_heads, 2)
    return dataclasses.replace(
        arch,
        vocab_size=96,
        context=min(arch.context, PROBE_CONTEXT),
        width=32,
        heads=kv_heads * min(arch.heads // arch.kv_heads, 2),
        kv_heads=kv_heads,
        head_dim=16,
        mlp_width=48,
    )


# Edits to the files


def _find_edited_files() -> set[str]:
    for name, stock in json.loads(_STOCK.read_text()).items():
        path = _FOLDER / f"{name}.py"
        source = path.read_bytes() if path.exists() else b""
        # The first test spares an untouched file the time to parse it.
        if _digest(source) != stock["file"] and _code_digest(source) != stock["code"]:
            _edited_files.add(name)
    return _edited_files


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def _code_digest(source: bytes) -> str:
    try:
        return _digest(_outline(ast.parse(source)).encode())
    except SyntaxError:  # caught in the middle of an edit
        return _digest(source)


def _outline(node: Any) -> str:
    """The syntax tree as text. `ast.dump` would keep docstrings, and differs between Python versions."""
    if isinstance(node, list):
        return " ".join(filter(None, map(_outline, node)))
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.FunctionDef) and node.name == "initialize":
        return ""  # it only sets weights, and every engine reads those
    fields = [f"{name}={_outline(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
    return f"{type(node).__name__}({','.join(fields)})"


# Edits at run time


def _runtime_patches() -> Iterator[str]:
    """Functions, classes and methods that a script replaced, in model/ or in the layers of torch."""
    for name in _FORWARD_PASS:
        python_module = sys.modules.get(f"gptcli.model.{name}")
        for key, value in _callables(python_module) if python_module else ():
            if not _is_original(key, value):
                yield f"gptcli.model.{name}.{key} is replaced"
            elif isinstance(value, type) and value.__module__ == f"gptcli.model.{name}":
                yield from _patched_methods(value)
    if "gptcli.model.transformer" not in sys.modules:
        return
    import torch.nn.functional as F
    from torch import nn

    for key in ("silu", "gelu", "relu", "linear", "rms_norm", "layer_norm", "scaled_dot_product_attention"):
        if not _is_original(key, getattr(F, key)):
            yield f"torch.nn.functional.{key} is replaced"
    for key in ("Linear", "Embedding", "RMSNorm", "LayerNorm", "Dropout"):
        if not _is_original(key, getattr(nn, key)):
            yield f"torch.nn.{key} is replaced"
        yield from _patched_methods(getattr(nn, key))
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        yield "a hook is registered for all modules"


def _patched_methods(kind: type) -> Iterator[str]:
    for key, value in _callables(kind):
        if key != "initialize" and not _is_original(key, value):
            yield f"{kind.__name__}.{key} is replaced"


def _callables(namespace: Any) -> Iterator[tuple[str, Any]]:
    for key, value in list(vars(namespace).items()):
        function = getattr(value, "__func__", value)  # of a classmethod
        is_generated = key.startswith("__") and key not in ("__init__", "__call__")
        if callable(function) and not is_generated and type(function).__module__ != "typing":
            yield key, function


def _is_original(key: str, value: Any) -> bool:
    """Whether it was defined under this name, by us, torch or Python. A wrapper cannot fake that."""
    home = (
        value.__globals__.get("__name__") if inspect.isfunction(value) else getattr(value, "__module__", "")
    )
    package = str(home).partition(".")[0]
    is_known = package in ("gptcli", "torch") or package in sys.stdlib_module_names
    return is_known and getattr(value, "__name__", None) == key


def _customisations(module: "Transformer") -> Iterator[str]:
    import torch

    from gptcli.model.positions import rope_tables
    from gptcli.model.quantized import QuantizedLinear, QuantizedTransformer
    from gptcli.model.transformer import Transformer

    bits = {name: layer.bits for name, layer in module.named_modules() if isinstance(layer, QuantizedLinear)}
    with torch.device("meta"):
        stock = QuantizedTransformer(module.arch, bits) if bits else Transformer(module.arch)
    yield from _differences(module, stock, "")
    if len(list(module.parameters())) < len(list(module.named_parameters(remove_duplicate=False))):
        yield "its layers share parameters"
    if len({layer.p for layer in module.modules() if isinstance(layer, torch.nn.Dropout)}) > 1:
        yield "its layers have different rates of dropout"
    if not module.frequencies.is_meta and not module.frequencies.cpu().equal(rope_tables(module.arch)):
        yield "its rotary frequencies are changed"


def _differences(layer: "nn.Module", stock: "nn.Module", path: str) -> Iterator[str]:
    name = path or "the model"
    parameters = dict(layer.named_parameters(recurse=False))
    if any(getattr(layer, hooks) for hooks in _HOOKS) or any(p._backward_hooks for p in parameters.values()):
        yield f"{name} has a hook"
    for key in vars(layer):
        if callable(getattr(type(layer), key, None)):
            yield f"the method {key} of {name} is replaced"
    if type(layer).__module__ == "gptcli.model.lora":
        return
    if type(layer) is not type(stock):
        yield f"{name} is a {type(layer).__name__}, not the stock {type(stock).__name__}"
    for key, value in vars(stock).items():
        is_setting = not (key.startswith("_") or key in ("training", "p") or callable(value))
        if is_setting and getattr(layer, key, None) != value:
            yield f"the {key} of {name} is changed"
    shapes = {key: parameter.shape for key, parameter in stock.named_parameters(recurse=False)}
    if {key: parameter.shape for key, parameter in parameters.items()} != shapes:
        yield f"{name} has other parameters than the stock one"
    children, stock_children = (
        {key: child for key, child in parent._modules.items() if child is not None}
        for parent in (layer, stock)
    )
    if children.keys() != stock_children.keys():
        yield f"{name} has other layers than the stock one"
        return
    for key, child in children.items():
        yield from _differences(child, stock_children[key], f"{path}.{key}".removeprefix("."))
