"""The backend's options, and a network that turns to int8 on the calls that it sees."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from bevel.network import Network, _Calibration

_NAMES = "int8", "max_error", "calibration_calls"


@dataclass(frozen=True)
class Options:
    int8: bool = False
    max_error: float = 0.1
    calibration_calls: int = 0
    share: float = 1
    """Of ``max_error``, for one region."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if unknown := [name for name in given if name not in _NAMES]:
            raise ValueError(f"options has {unknown}, and Bevel's are {list(_NAMES)}")
        options = cls(**given)
        if not options.int8 and given.keys() - {"int8"}:
            raise ValueError('max_error and calibration_calls need the option "int8": True')
        if not options.max_error >= 0:
            raise ValueError(f"max_error is {options.max_error}, expected 0 or more")
        if type(options.calibration_calls) is not int or options.calibration_calls < 0:
            raise ValueError(
                f"calibration_calls is {options.calibration_calls!r:.100}, expected a count"
            )
        return options


class Converting:
    """Stands for a network, which it converts once it has seen enough calls."""

    def __init__(self, network: Network, options: Options) -> None:
        self.network = network
        self._options = options
        self._calls = 0
        # A thread takes the calibration out while it uses it. Others run in float meanwhile.
        self._idle: list[_Calibration] = []
        with suppress(ValueError):  # it has no layers
            self._idle.append(_Calibration(network))

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._idle:
            self._learn(inputs)
        return self.network.run(inputs)

    def _learn(self, inputs: Mapping[str, Tensor]) -> None:
        try:
            calibration = self._idle.pop()
        except IndexError:
            return
        is_done = False
        try:
            is_done = self._try_converting(calibration, inputs)
        finally:
            if not is_done:
                self._idle.append(calibration)

    def _try_converting(self, calibration: _Calibration, inputs: Mapping[str, Tensor]) -> bool:
        try:
            calibration.add(inputs)
        except ValueError:  # it is unfit, as with NaN, and the next call may do
            return False
        self._calls += 1
        if self._calls < self._options.calibration_calls:
            return False
        with suppress(ValueError):  # then it stays in float
            self.network = calibration.quantize(
                self._options.max_error * self._options.share,
                # A first call may be a warm-up on noise, from which no range should be taken.
                only_safe=self._options.calibration_calls == 0,
            )
        return True
