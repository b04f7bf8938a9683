"""Acts when a package is imported, for those too slow or too fragile to import on a guess."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast


class AfterImport:
    """Calls ``action`` once ``package`` has been imported, unless ``remove`` comes first."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package, self._action = package, action
        self._searching = False
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._package or self._searching:  # the import lock guards this flag
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _ThenAct(spec.loader, self._act))
        return spec

    def _act(self) -> None:
        if self in sys.meta_path:
            self.remove()
            self._action()


class _ThenAct:
    """A loader that steps aside before its module runs."""

    def __init__(self, loader: Any, action: Callable[[], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()
