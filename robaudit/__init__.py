"""A robustness audit for PyTorch classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robaudit.errors import InputError

__all__ = ["InputError", "Result", "audit_model", "read_run", "run_spec"]

if TYPE_CHECKING:
    from robaudit.api import audit_model, run_spec
    from robaudit.runner.run import Result, read_run
else:

    def __getattr__(name: str) -> Any:
        """Late, as the command's --help and reports must not wait for torch."""
        homes = {
            "audit_model": "api",
            "run_spec": "api",
            "Result": "runner.run",
            "read_run": "runner.run",
        }
        if name not in homes:
            raise AttributeError(f"module 'robaudit' has no attribute {name!r}")
        return getattr(import_module(f"robaudit.{homes[name]}"), name)
