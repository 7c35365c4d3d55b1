"""The options of Step B, checked once for Python, the command line and study files."""

from typing import Any, Literal

from pydantic import Field

from emucal.errors import InputError
from emucal.spec import Spec

type Case = Literal[1, 2, 3, "strict", "joint"]

CASES: dict[Case, str] = {
    1: "the emulator's mean, as if exact",
    2: "the emulator's error, at median hyperparameters",
    3: "the emulator's error and its hyperparameters, cut",
    "strict": "whole emulator functions, cut",
    "joint": "full Bayes, with feedback",
}
TUNE, TARGET_ACCEPT = 300, 0.82


def as_case(case: Any) -> Case:
    for known in CASES:
        if str(case).lower() == str(known):
            return known
    raise InputError(f"no case {case!r}; expected one of {', '.join(map(str, CASES))}")


class Choices(Spec):
    """How the observations scatter around the system; see :func:`emucal.calibrate`."""

    noise: Any = "normal"
    autocorrelation: bool = False
    realisation: bool = False
    group: str | None = None
    vary: tuple[str, ...] = ()


class Sampling(Spec):
    seed: int
    draws: int = Field(default=1000, ge=10)
    tune: int = Field(default=TUNE, ge=30)
    chains: int = Field(default=4, ge=1)
    cores: int | None = Field(default=None, ge=1)
    target_accept: float = Field(default=TARGET_ACCEPT, gt=0, lt=1)
    power: float | None = Field(default=None, gt=0, le=1)
    pointwise: bool | None = None
    progressbar: bool = True
