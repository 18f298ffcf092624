"""What makes two audits the same question."""

import hashlib
import json
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn

from robaudit.data.samples import Samples
from robaudit.errors import InputError
from robaudit.models.checkpoints import shards
from robaudit.reference import Reference
from robaudit.rows import tensor_bytes
from robaudit.spec import Question
from robaudit.threat.domain import Domain

VERSION = version("robaudit")
_LIBRARIES = ("torch", "numpy", "PIL", "torchvision", "timm", "transformers")


def versions() -> dict[str, str]:
    """Of the libraries that this audit has loaded."""
    loaded = {
        name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules
    }
    return {"robaudit": VERSION, "python": platform.python_version(), **loaded}


def file_digest(path: Path) -> str:
    """Of all the parts of that checkpoint."""
    digest = hashlib.sha256()
    for part in shards(path):
        try:
            with part.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise InputError(f"{part} cannot be read: {error.strerror}; check the path") from None
    return digest.hexdigest()


def net_digest(net: nn.Module) -> str:
    """For a model that has no checkpoint file, and perhaps no source file."""
    digest = hashlib.sha256()
    for kind in map(type, net.modules()):
        code = getattr(getattr(kind, "forward", None), "__code__", None)
        digest.update(repr([kind.__name__, code and (code.co_code, code.co_names)]).encode())
    for name, tensor in net.state_dict().items():
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor_bytes(tensor))
    return digest.hexdigest()


def domain_digest(domain: Domain) -> str:
    """Features are constrained by name, so a changed header alone can change this."""
    parts = [None if part is None else part.tolist() for part in vars(domain).values()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def question_digest(question: Question, weights: str, samples: Samples) -> str:
    asked = {key: _portable(getattr(question, key)) for key in Question.model_fields}
    data = [samples.digest, samples.class_names, samples.feature_names]
    parts = [VERSION, weights, data, question.model.code_digest(), asked]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _portable(value: Any) -> Any:
    """As JSON, with code as its digest. Where a file lies is left out: other digests cover it."""
    match value:
        case Reference():
            return [value.name, value.code_digest()]
        case BaseModel():
            fields = {key: getattr(value, key) for key in type(value).model_fields}
            kept = {key: item for key, item in fields.items() if not _is_location(key, item)}
            return [type(value).__name__, _portable(kept)]
        case dict():
            return sorted([str(key), _portable(item)] for key, item in value.items())
        case list() | tuple():
            return [_portable(item) for item in value]
    return repr(value)


def _is_location(key: str, value: Any) -> bool:
    in_memory = key in ("net", "source")
    return in_memory or (isinstance(value, str | Path) and Path(value).is_absolute())
