"""Detect edits to the model's source, so that no fast path stands in for code that it does not implement.

The C++ kernels and the exporters reimplement the stock `Transformer`. There are two checks:

- `find_edit` notices any change to the files of the forward pass. It compares code, not results, because
  no probe shows a window longer than itself or a `print`. Comments, docstrings and `initialize` do not count.
- `passes_probe` compares results on a small model. It covers the edits that may or may not matter, such as
  those to architecture.py and lora.py.

With unedited files neither check needs torch or the cache. A checkpoint stores the `current_edits` that it
was trained with, so that `differs_from` can tell when it is loaded under other code.
"""

import ast
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptcli.model.architecture import Architecture, DeltaSizes

if TYPE_CHECKING:
    from gptcli.model.transformer import Transformer

PROBE_CONTEXT = 2048  # at most; attention's cost grows with its square

_FOLDER = Path(__file__).parent
STOCK_FILE = _FOLDER / "stock.json"  # the fingerprints of the code that the fast paths implement
_FORWARD_PASS = {
    *("cache.py", "frequencies.py", "future.py", "layers.py", "positions.py", "quantized.py"),
    *("transformer.py", "mixers/attention.py", "mixers/base.py", "mixers/spec.py"),
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _read_sources() -> dict[str, bytes]:
    # Not mixers/__init__.py, since listing a new mixer changes no model that does not use it.
    paths = (path for path in sorted(_FOLDER.rglob("[a-z]*.py")) if path.name != "edits.py")
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}


_STOCK: dict[str, dict[str, str]] = json.loads(STOCK_FILE.read_text())
_SOURCES = _read_sources()  # read now, as the next experiment is often written while this one trains
_edited_files: set[str] = set()  # never shrinks: a restored file may have been imported with its edit


def find_edit(arch: Architecture) -> str | None:
    """Why this model's forward pass is not the stock one, as a clause for a message. None if it is."""
    if not (edited := _find_edited_files() & _forward_pass(arch)):
        return None
    return f"gptcli/model/{min(edited)} is {'edited' if min(edited) in _STOCK else 'new'}"


def current_edits(arch: Architecture | None = None) -> dict[str, str]:
    """The files that `find_edit` would name, each with a hash of its code."""
    return _edits_among(_forward_pass(arch))


def differs_from(trained_with: dict[str, str]) -> str | None:
    """How this code differs from that of some earlier `current_edits`, as a clause. None if it does not."""
    now = _edits_among(_FORWARD_PASS | trained_with.keys())
    # Not `now == trained_with`, as an edited file may have been recorded as the new stock since.
    code = {name: _code_hash(_SOURCES[name]) for name in trained_with.keys() & _SOURCES.keys()}
    if now.keys() <= code.keys() and code == trained_with:
        return None
    return f"was trained with {_described(trained_with)}, and this is {_described(now)}"


def has_stock_forward(module: "Transformer") -> bool:
    """Whether calling the module is just `logits(hidden(tokens))`, so that a caller may run the two apart."""
    stock = (lambda self, tokens: self.logits(self.hidden(tokens))).__code__
    code = getattr(module.forward, "__code__", None)
    is_same = code is not None and (code.co_code, code.co_names) == (stock.co_code, stock.co_names)
    return is_same and not any(getattr(module, hooks) for hooks in _HOOKS)


def passes_probe(check: str, arch: Architecture, compare: Callable[[Architecture], bool]) -> bool:
    """Whether a fast path gives the module's results, for models like `arch`.

    It does if no stock file is edited. Otherwise `compare` decides on a small probe architecture
    (see `build_probe`), and the user's cache remembers the verdict under the name `check`.
    """
    if _find_edited_files().isdisjoint(_STOCK):
        return True
    from gptcli.storage.cache import remembered

    probe = _probe_architecture(arch)
    builds = [(path.name, path.stat().st_mtime_ns) for path in sorted(_FOLDER.parent.glob("kernels/**/*.so"))]
    key = repr((check, probe, fingerprints(), builds))
    return remembered("probes", key, lambda: bytes([compare(probe)])) == bytes([True])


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
    return {name: {"file": _hash(text), "code": _code_hash(text)} for name, text in _read_sources().items()}


def _probe_architecture(arch: Architecture) -> Architecture:
    """A narrow copy of `arch` with all its layers and switches, since an edit may apply to only some."""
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
        rotary_dim=arch.rotary_dim and 8,
        delta_sizes=arch.delta_sizes and DeltaSizes(key_heads=1, value_heads=2, key_dim=16, value_dim=16),
    )


def _forward_pass(arch: Architecture | None) -> set[str]:
    return _FORWARD_PASS | {f"mixers/{name}.py" for name in (arch.mixers if arch else ())}


def _find_edited_files() -> set[str]:
    _edited_files.update(name for name, source in _read_sources().items() if not _is_stock(name, source))
    return _edited_files


def _edits_among(names: Iterable[str]) -> dict[str, str]:
    sources = {name: _SOURCES[name] for name in sorted(names) if name in _SOURCES}
    return {name: _code_hash(source) for name, source in sources.items() if not _is_stock(name, source)}


def _is_stock(name: str, source: bytes) -> bool:
    # The file's hash spares an untouched file the time to parse it.
    stock = _STOCK.get(name)
    return stock is not None and (_hash(source) == stock["file"] or _code_hash(source) == stock["code"])


def _described(edits: dict[str, str]) -> str:
    # Earlier releases also stored, with no hash, a clause for each function that a script had replaced.
    clauses = [f"gptcli/model/{name}, version {code[:8]}" if code else name for name, code in edits.items()]
    return f"edited model code ({'; '.join(clauses)})" if edits else "the stock model code"


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def _code_hash(source: bytes) -> str:
    try:
        return _hash(_outline(ast.parse(source)).encode())
    except SyntaxError:  # caught in the middle of an edit
        return _hash(source)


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
