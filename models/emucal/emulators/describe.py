"""What an emulator is, in a sentence or two."""

from collections import Counter

from emucal.emulators.emulator import Emulator


def describe(emulator: Emulator) -> str:
    runs, plan, weights = emulator.runs, emulator.plan, len(emulator.reduction.basis)
    kind = "A GP" if weights == 1 else "A GP for each output"
    if plan.basis != "outputs":
        sets = len(emulator.groups)
        kind = f"GPs on {weights} principal components, with "
        kind += "shared hyperparameters" if sets == 1 else f"{sets} sets of hyperparameters"
    kernels = Counter(form.kernel for form in plan.forms)
    parts = [f"Kernel: {', '.join(kernels)}", f"{plan.forms[0].mean} mean"]
    if plan.forms[0].nugget:
        parts.append("a nugget for the simulator's noise" if plan.noisy else "a nugget")
    if (widen := max(form.widen for form in plan.forms) ** 0.5) > 1.05:
        parts.append(f"intervals widened {widen:.2g} times after cross-validation")
    return f"{kind}, fitted to {repr(runs).strip('<>')}. {'; '.join(parts)}."
