"""What `patch_model` returns."""


class Patched(dict[str, str]):
    """The kernel that each swapped module now uses, by module name.

    residuals: the norms whose kernel also does the residual add before them.
    limits: for a swapped module, the cases in which it is known to run its own code.
    skipped: why each other likely module was left alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.residuals: list[str] = []
        self.limits: dict[str, str] = {}
        self.skipped: dict[str, str] = {}

    def __str__(self) -> str:
        kernels = list(self.values())
        swapped = ", ".join(f"{kernels.count(kernel)} {kernel}" for kernel in dict.fromkeys(kernels)) or "nothing"
        lines = [f"swapped {swapped}"]
        if self.residuals:
            lines.append(f"fused the residual add into {len(self.residuals)} of the norms")
        lines += [f"{name or 'the model'}: {why}" for name, why in self.limits.items()]
        lines += [f"left {name or 'the model'} alone: {why}" for name, why in self.skipped.items()]
        return "\n".join(lines)
