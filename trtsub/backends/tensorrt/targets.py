"""Which GPUs have which types."""

_FIRST_WITH = {"bf16": 80, "fp8": 89}


def missing_types(target: str, precision: str) -> dict[str, str]:
    """For each part of the precision that a target such as "sm86" lacks, the first that has it."""
    return {
        part: f"{first / 10:.1f}"
        for part in precision.split("+")
        if int(target.removeprefix("sm")) < (first := _FIRST_WITH.get(part, 0))
    }
