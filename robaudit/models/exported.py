"""Models saved whole, by torch.export or TorchScript. Loading one can run code."""

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from robaudit.errors import InputError
from robaudit.fields import SpecPath
from robaudit.models.checkpoints import file_kind, members
from robaudit.models.source import LoadedModel, Source
from robaudit.user_code import blame

_ANY_NUMBER = 2**31


class Rebatched(nn.Module):
    """Takes batches of any size to a graph that takes from `least` to `most` rows."""

    def __init__(self, graph: nn.Module, least: int, most: int, keyword: str = "") -> None:
        super().__init__()
        self.graph, self.least, self.most, self.keyword = graph, least, most, keyword

    def forward(self, x: Tensor) -> Any:
        answers = [self._padded(batch) for batch in x.contiguous().split(self.most)]
        return tree_map(lambda *parts: torch.cat(parts) if _has_rows(parts[0]) else None, *answers)

    def _padded(self, x: Tensor) -> Any:
        if len(x) >= self.least:
            return self._call(x)
        filler = x[:1].expand(self.least - len(x), *x.shape[1:])
        answer = self._call(torch.cat([x, filler]))
        return tree_map(lambda part: part[: len(x)] if _has_rows(part) else None, answer)

    def _call(self, x: Tensor) -> Any:
        return self.graph(**{self.keyword: x}) if self.keyword else self.graph(x)


def _has_rows(part: Any) -> bool:
    return isinstance(part, Tensor) and part.ndim > 0


def _load_script(file: Path, **options: Any) -> Any:
    from torch.jit._serialization import load  # torch has withdrawn its public name

    return load(file, **options)


class Exported(Source):
    exported: SpecPath

    def code_digest(self) -> str:
        file_kind(self.exported)  # names a missing file
        with self.exported.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _load(self, checkpoint: Path | None, device: torch.device) -> LoadedModel:
        kind = file_kind(self.exported)
        if kind not in ("pt2", "torchscript"):
            raise InputError(
                f"model.exported: {self.exported} is neither a torch.export nor a TorchScript "
                "file; give a checkpoint as model.weights, with its class as model.factory"
            )
        remedy = f"export it again with torch {torch.__version__}"
        doing = f"model.exported: loading {self.exported}"
        with blame(doing, remedy), warnings.catch_warnings(action="ignore"):
            net = (self._program if kind == "pt2" else self._script)(device)
        net.graph = self._fill(net.graph, checkpoint)
        return LoadedModel(net)

    def _program(self, device: torch.device) -> Rebatched:
        from torch.export.passes import move_to_device_pass

        with self.exported.open("rb") as file:
            program = move_to_device_pass(torch.export.load(file), device)
        # A block under no_grad or autocast is a graph of its own.
        parts = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
        for node in (node for part in parts for node in part.graph.nodes):
            if schema := getattr(node.target, "_schema", None):
                names = (argument.name for argument in schema.arguments)
                self._require_eval(schema.name, dict(zip(names, node.args, strict=False)))
        inputs = program.graph_signature.user_inputs
        if len(inputs) != 1:
            raise InputError(
                f"model.exported: {self.exported} takes {len(inputs)} inputs; export it with one"
            )
        rows = next(n for n in program.graph.nodes if n.name == inputs[0]).meta["val"].shape[0]
        _, keywords = program.call_spec.in_spec.unflatten([None])
        if isinstance(rows, int):
            return Rebatched(program.module(), rows, rows, *keywords)
        bounds = program.range_constraints[rows.node.expr]
        most = int(min(bounds.upper, _ANY_NUMBER))
        return Rebatched(program.module(), int(bounds.lower), most, *keywords)

    def _script(self, device: torch.device) -> Rebatched:
        net = _load_script(self.exported, map_location=device)
        graph = net.inlined_graph
        for node in graph.nodes():
            if node.kind() in ("aten::batch_norm", "aten::dropout", "aten::feature_dropout"):
                names = (
                    argument.name for argument in torch._C.parse_schema(node.schema()).arguments
                )
                values = (value.toIValue() for value in node.inputs())
                self._require_eval(node.kind(), dict(zip(names, values, strict=True)))
        return Rebatched(net, *self._traced_rows(net, device))

    def _traced_rows(self, net: nn.Module, device: torch.device) -> tuple[int, int]:
        """A trace may have its example's batch size built in. Only trying another one tells."""
        if "traced_inputs.pkl" not in members(self.exported):
            return 1, _ANY_NUMBER
        shaped: Any = net
        with suppress(RuntimeError):  # this replays the example, perhaps on a GPU that is absent
            shaped = _load_script(self.exported, map_location="cpu", _restore_shapes=True)
        example = list(shaped.graph.inputs())[-1].type()
        if not isinstance(example, torch.TensorType) or not (shape := example.sizes()):
            return 1, _ANY_NUMBER
        rows = shape[0] + 1
        with suppress(RuntimeError):
            answer = net.eval()(torch.zeros(rows, *shape[1:], dtype=example.dtype(), device=device))
            if any(_has_rows(part) and len(part) == rows for part in tree_leaves(answer)):
                return 1, _ANY_NUMBER
        return shape[0], shape[0]

    def _require_eval(self, operation: str, arguments: dict[str, Any]) -> None:
        """A trace keeps the mode that it was made in, whatever `eval()` says later."""
        drops = "dropout" in operation and arguments.get("train") and arguments.get("p")
        if drops or ("batch_norm" in operation and arguments.get("training")):
            raise InputError(
                f"model.exported: {self.exported} runs {operation} in training mode; "
                "call model.eval() and export it again"
            )
