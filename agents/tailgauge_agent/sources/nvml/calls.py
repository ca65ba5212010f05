"""What each of NVML's errors means for the reading, the GPU and this process."""

from collections.abc import Callable
from typing import Any

import pynvml as nvml

# Numbers, not the binding's constants, which old releases lack.
NOT_SUPPORTED = 3
NOT_FOUND = 6
_INSUFFICIENT_SIZE = 7
TIMEOUT = 10
FUNCTION_NOT_FOUND = 13
_FOR_GOOD = (NOT_SUPPORTED, 4, FUNCTION_NOT_FOUND, 25)
_GPU_DOWN = (15, 16)
_NEEDS_NEW_PROCESS = (1, 18)  # The binding never unloads the library, so a new driver needs a new process.
_UNKNOWN = 999


class RestartError(Exception):
    """This process can no longer read the driver, but a new one may."""


class GpuDownError(Exception):
    pass


def reason(error: Exception) -> str:
    if getattr(error, "value", None) == _UNKNOWN:
        return f"{error}; if this lasts in a container, it has lost its devices and must be made anew"
    return str(error)


class Calls:
    """Makes one GPU's calls, and keeps the reason for each reading that is missing."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        self.turned_off: set[str] = set()

    def __call__(self, reading: str, function: Callable[..., Any], *arguments: object) -> Any:
        """The function's result, or None."""
        if reading in self.turned_off:
            return None
        try:
            try:
                result = function(*arguments)
            except nvml.NVMLError as error:
                if error.value != _INSUFFICIENT_SIZE:
                    raise
                result = function(*arguments)  # A list grew between the binding's two calls.
        except nvml.NVMLError as error:
            if error.value in _NEEDS_NEW_PROCESS:
                raise RestartError(str(error)) from None
            if error.value in _GPU_DOWN:
                raise GpuDownError(str(error)) from None
            if error.value in _FOR_GOOD:
                self.turned_off.add(reading)
            self.problems[reading] = reason(error)
            return None
        if self.problems:
            self.problems.pop(reading, None)
        return result

    def turn_off(self, reading: str, why: str) -> None:
        self.turned_off.add(reading)
        self.problems[reading] = why


def newest_of(*names: str) -> Callable[..., Any]:
    """Calls the first of the binding's functions that both it and the driver have."""
    functions = [getattr(nvml, name) for name in names if hasattr(nvml, name)]

    def call(*arguments: object) -> Any:
        while len(functions) > 1:
            try:
                return functions[0](*arguments)
            except nvml.NVMLError as error:
                if error.value != FUNCTION_NOT_FOUND:
                    raise
                del functions[0]
        return functions[0](*arguments)

    return call
