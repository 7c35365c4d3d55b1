"""Run a study file: Step A, validations, calibrations and reports."""

import json
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from emucal.analysis.validation import validate
from emucal.calibration.calibrate import calibrate
from emucal.calibration.compare import side_by_side
from emucal.emulators.fit import emulate
from emucal.errors import InputError
from emucal.spec import Spec
from emucal.storage import atomic, check_writable
from emucal.studies.data import Given, StudyData, read_data, within
from emucal.studies.schema import Report, Study, read_study
from emucal.studies.stages import Stage, Store


def run_study(
    study: str | os.PathLike[str],
    folder: str | os.PathLike[str] | None = None,
    *,
    say: Callable[[str], None] = lambda _: None,
    progressbar: bool = True,
) -> dict[str, xr.DataTree]:
    """Run the stages of a study file that ``folder`` does not already hold.

    Parameters
    ----------
    study : path
        A TOML file; see ``docs/studies.md``.
    folder : path, optional
        Where results go. By default ``<study's name>-results``, in the working folder.
    say : function, optional
        Is given a line of text as each stage is run or reused; ``print``, for instance.

    Returns
    -------
    dict of DataTree
        ``"emulator"``, each ``"validation-NAME"`` and each ``"calibration-NAME"``, which is a
        comparison if it has several cases. They are also in ``folder``, as ``.nc`` files.
    """
    path = Path(study)
    spec = read_study(path)
    data = read_data(spec, path.parent)
    folder = Path(f"{path.stem}-results" if folder is None else folder)
    _check_folder(folder, spec, data, path)
    store = Store(folder / "stages", say)
    store.folder.mkdir(parents=True, exist_ok=True)
    stages = _run_stages(spec, data, store, progressbar)
    checks = [stages[f"validation-{name}"] for name in spec.validation]
    pages = {
        page: _report(store, page, [stages[subject], *checks], spec.report)
        for page, subject in _pages(spec).items()
    }
    # Only now, so that a run killed on the way leaves the last complete results as they were.
    files = {f"{name}.nc": stage.path for name, stage in stages.items()} | pages
    for name, stored in files.items():
        with atomic(folder / name) as temporary:
            shutil.copyfile(stored, temporary)
    record = {
        "seed": spec.seed,
        "versions": json.loads(stages["emulator"].result.attrs["versions"]),
        "sha256": data.checksums,
        "results": {name: f"stages/{stored.name}" for name, stored in files.items()},
        "study": spec.model_dump(),
    }
    with atomic(folder / "study.json") as temporary:
        temporary.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    say(f"Wrote {', '.join(str(folder / page) for page in pages)}")
    return {name: stage.result for name, stage in stages.items()}


def _pages(spec: Study) -> dict[str, str]:
    """What each report is about. Calibrations have one each, as each has its own verdict."""
    subjects = [f"calibration-{name}" for name in spec.calibration] or ["emulator"]
    pages = ["report.html", *(f"report-{name}.html" for name in list(spec.calibration)[1:])]
    return dict(zip(pages, subjects, strict=True))


def _check_folder(folder: Path, spec: Study, data: StudyData, study: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder}: is a file; give a folder for the results")
    sources = {(study.parent / name).resolve() for name in (study.name, *data.checksums)}
    results = [f"validation-{name}.nc" for name in spec.validation]
    results += [f"calibration-{name}.nc" for name in spec.calibration]
    for name in ("study.json", "emulator.nc", *results, *_pages(spec)):
        check_writable(folder / name)
        if (folder / name).resolve() in sources:
            raise InputError(f"{folder / name}: is also an input; choose another results folder")


def _run_stages(spec: Study, data: StudyData, store: Store, progressbar: bool) -> dict[str, Stage]:
    sampling: dict[str, Any] = {"random_seed": spec.seed, "progressbar": progressbar}

    def recipe(stage: str, settings: Spec, given: Given, **more: Any) -> dict[str, Any]:
        # Each case is a stage, and the truth only labels their comparison.
        return {
            "stage": stage,
            "settings": settings.model_dump(exclude={"cases", "truth"}),
            "sha256": data.emulator.checksums | given.checksums,
            "seed": spec.seed,
            **more,
        }

    with within("emulator"):
        fit = store.result(
            "emulator",
            recipe("emulator", spec.emulator, data.emulator, runs=spec.runs.model_dump()),
            partial(emulate, **data.emulator.arguments, **dict(spec.emulator), **sampling),
        )
    stages, after = {"emulator": fit}, fit.path.name
    for name, check in spec.validation.items():
        given = data.validation[name]
        with within(f"validation.{name}"):
            stages[f"validation-{name}"] = store.result(
                f"validation {name}",
                recipe("validation", check, given, after=after),
                partial(validate, fit.result, **dict(check) | given.arguments, **sampling),
            )
    for name, own in spec.calibration.items():
        given = data.calibration[name]
        options = {key: value for key, value in own if key not in ("cases", "truth")}
        options |= given.arguments
        with within(f"calibration.{name}"):
            cases = [
                store.result(
                    f"calibration {name}, case {case}",
                    recipe("calibration", own, given, after=after, case=case),
                    partial(calibrate, fit.result, case=case, **options, **sampling),
                )
                for case in own.cases
            ]
        stages[f"calibration-{name}"] = _compare(store, cases, own.truth)
    return stages


def _compare(store: Store, cases: list[Stage], truth: dict[str, float]) -> Stage:
    if len(cases) == 1:
        return cases[0]
    recipe = {
        "stage": "comparison",
        "after": [case.path.name for case in cases],
        "sha256": json.loads(cases[0].result.attrs["recipe"])["sha256"],
        "truth": truth,
    }
    return store.keep(recipe, side_by_side([case.result for case in cases], truth=truth or None))


def _report(store: Store, name: str, shown: list[Stage], spec: Report) -> Path:
    def write(path: Path) -> None:
        # Only now, so that bad input is refused without waiting for matplotlib.
        from emucal.present import report

        report([stage.result for stage in shown], path, **dict(spec))

    after = [stage.path.name for stage in shown]
    return store.page(
        name, {"stage": "report", "settings": spec.model_dump(), "after": after}, write
    )
