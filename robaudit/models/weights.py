"""Finds a model's weights among a checkpoint's contents, and loads all of them or none."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robaudit.errors import InputError
from robaudit.fields import listing

DEEPEST = 8  # levels of dicts that are searched
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_LIKELY_WRAPPERS = {"module", "model"}  # these may be a layer's own name too
_COUNTERS = ("num_batches_tracked", "n_averaged")  # no output depends on them
_OTHER_STATE = ("_extra_state", "_packed_params", "_packed_params.dtype")  # not tensors
_TRAINING_ONLY = re.compile(r"(^|[._])(loss|criterion|metrics?)([._]|$)")
_FIT_REMEDY = "check that model.factory (or the model's name) and model.args are those of training"


class Entry(NamedTuple):
    home: str  # the dotted path of the dict that holds it
    value: Any


def entries(contents: Any, path: Path) -> dict[str, Entry]:
    """Every tensor in a checkpoint, by its dotted path."""
    seen = set()

    def walk(node: Any, home: str, depth: int) -> Iterator[tuple[str, Entry]]:
        if depth > DEEPEST or not isinstance(node, Mapping | list | tuple) or id(node) in seen:
            return
        seen.add(id(node))
        for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            name = f"{home}.{key}" if home else str(key)
            if isinstance(value, Tensor) or name.endswith(_OTHER_STATE):
                yield name, Entry(home, value)
            else:
                yield from walk(value, name, depth + 1)

    if found := dict(walk(contents, "", 0)):
        return found
    raise InputError(f"{path} is no checkpoint: it holds no weights; save model.state_dict() in it")


def load_weights(net: nn.Module, contents: Any, path: Path, key: str | None) -> None:
    stored = entries(contents, path)
    state = net.state_dict(keep_vars=True)
    if not state:
        raise InputError(f"the model has no weights to load from {path}; remove model.weights")
    tied = defaultdict(list)  # safetensors keeps one name for each shared tensor
    for name, value in state.items():
        tied[id(value) if isinstance(value, Tensor) else name].append(name)
    needed = [names for names in tied.values() if not names[0].endswith(_COUNTERS)]

    def missing(found: dict[str, str]) -> list[str]:
        return [names[0] for names in needed if found.keys().isdisjoint(names)]

    sets = _sets(stored, state)
    whole = {prefix: found for prefix, found in sets.items() if not missing(found)}
    if not whole:
        found = max(sets.values(), key=len, default={})
        unused = [name for name in stored if name not in found.values()]
        has = f", and has {listing(unused, 3)}" if unused else ""
        lacked = listing(missing(found), 3)
        renamed = hasattr(net, "save_pretrained")
        hint = ". If save_pretrained wrote it, load it through model.transformers" * renamed
        raise InputError(f"{path} lacks the model's {lacked}{has}; {_FIT_REMEDY}{hint}")

    prefix = _choose(whole, key, path)
    found = whole[prefix]
    homes = {stored[name].home for name in found.values()}
    others = {name for other in whole.values() for name in other.values()}
    unused = [
        name
        for name, entry in stored.items()
        if entry.home in homes
        and name not in others
        and not name.endswith(_COUNTERS)
        and (_within(name, prefix) or not (key == prefix or _TRAINING_ONLY.search(name)))
    ]
    if unused:
        beside = not any(_within(name, prefix) for name in unused)
        remedy = f", or set model.weights_key: {prefix} to leave them out" if beside else ""
        raise InputError(
            f"{path} has {listing(unused, 3)}, which the model lacks; {_FIT_REMEDY}{remedy}"
        )

    for names in tied.values():
        values = [stored[found[name]].value for name in names if name in found]
        if any(not torch.equal(values[0], value) for value in values[1:]):
            raise InputError(
                f"{path} has differing {listing(names, 3)}, which the model ties; {_FIT_REMEDY}"
            )
        state.update((name, values[0]) for name in names if values)
    try:
        net.load_state_dict(state)  # `state` also carries the versions that some layers ask for
    except RuntimeError as error:
        first = str(error).split("\n\t")[:2][-1].strip().rstrip(".")
        raise InputError(f"{path} does not fit the model: {first}; {_FIT_REMEDY}") from None


def _sets(stored: Collection[str], wanted: Collection[str]) -> dict[str, dict[str, str]]:
    """For each prefix in the file, the stored name of each wanted tensor that lies under it."""
    for wrappers in (_WRAPPERS | _LIKELY_WRAPPERS, _WRAPPERS, set()):
        bare = {tuple(p for p in name.split(".") if p not in wrappers): name for name in wanted}
        if len(bare) == len(wanted):
            break
    sets: dict[str, dict[str, str]] = defaultdict(dict)
    for name in stored:
        parts = name.split(".")
        for cut in range(len(parts)):
            if match := bare.get(tuple(p for p in parts[cut:] if p not in wrappers)):
                sets[".".join(parts[:cut])][match] = name
    # The same tensors lie under "", "model" and "model.module": the longest name says most.
    prefixes = {frozenset(sets[prefix].values()): prefix for prefix in sorted(sets, key=len)}
    return {prefix: found for prefix, found in sets.items() if prefix in prefixes.values()}


def _choose(prefixes: Collection[str], key: str | None, path: Path) -> str:
    def named(word: str) -> list[str]:
        if word.strip(".") in prefixes:
            return [word.strip(".")]
        starting = [prefix for prefix in prefixes if _within(prefix, word)]
        return starting or [prefix for prefix in prefixes if f".{word}." in f".{prefix}."]

    def shortest(prefix: str) -> str:
        parts = prefix.split(".")
        words = (".".join(parts[: count + 1]) for count in range(len(parts)))
        return next(word for word in words if named(word) == [prefix]) or "."

    chosen = list(prefixes) if key is None else named(key)
    if len(chosen) == 1:
        return chosen[0]
    problem = "holds several sets of weights" if chosen else f"has no weights under {key}"
    choices = ", ".join(map(shortest, prefixes))
    raise InputError(f"{path} {problem}; set model.weights_key to one of: {choices}")


def _within(name: str, prefix: str) -> bool:
    return not prefix or name.startswith(f"{prefix}.")
