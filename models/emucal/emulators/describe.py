"""What an emulator is, in a sentence or two."""

from emucal.emulators.emulator import Emulator


def describe(emulator: Emulator) -> str:
    runs, plan, weights = emulator.runs, emulator.plan, len(emulator.reduction.basis)
    kind = "A GP" if weights == 1 else "A GP for each output"
    if plan.basis != "outputs":
        sets = len(emulator.groups)
        kind = f"GPs on {weights} principal components, with "
        kind += "shared hyperparameters" if sets == 1 else f"{sets} sets of hyperparameters"
    kernels, means = ({getattr(form, key): 0 for form in plan.forms} for key in ("kernel", "mean"))
    parts = [f"Kernel: {', '.join(kernels)}", f"{' or '.join(means)} mean"]
    if warps := {form.layer.style: 0 for form in plan.forms if form.layer}:
        parts.append(f"a learned warp of the inputs ({', '.join(warps)})")
    if plan.forms[0].nugget:
        parts.append("a nugget for the simulator's noise" if plan.noisy else "a nugget")
    if any(form.uneven for form in plan.forms):
        parts[-1] += ", which varies with the inputs"
    if (widen := max(form.widen for form in plan.forms) ** 0.5) > 1.05:
        parts.append(f"intervals widened {widen:.2g} times after cross-validation")
    return f"{kind}, fitted to {repr(runs).strip('<>')}. {'; '.join(parts)}."
