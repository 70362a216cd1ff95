"""What a model records of its data, so that a refit can skip the files that have not changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bigglm.core.arrays import Floats
from bigglm.design.data_profile import DataProfile
from bigglm.io.listing import DataFile
from bigglm.linalg.information import Information


class InputFile(NamedTuple):
    """One listed file. `is_used` is false if its partition directory was pruned."""

    path: str
    size: int
    version: str
    is_used: bool


def describe_inputs(files: Mapping[DataFile, bool]) -> tuple[InputFile, ...]:
    """Record each file's version. `files` maps a file to its `InputFile.is_used`."""
    return tuple(
        InputFile(str(file), file.size, file.version, used) for file, used in files.items()
    )


class Secrets:
    """Holds the storage options in this process only: pickling discards them."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = options

    def __reduce__(self) -> tuple[type[Secrets], tuple[()]]:
        return Secrets, ()


@dataclass(frozen=True)
class Changes:
    """How the data of a refit differs from that of the previous model.

    Attributes
    ----------
    new_files, changed_files, gone_files : list of str
        The paths that were added, rewritten and removed.
    new_levels, gone_levels : dict
        The levels that appeared and disappeared, by factor.
    replaced_baselines : dict
        For each factor whose baseline disappeared: that level, and the new baseline.
    beyond_knots : dict
        For each spline, the number of fitted rows outside its boundary knots.
    """

    new_files: list[str] = field(default_factory=list)
    changed_files: list[str] = field(default_factory=list)
    gone_files: list[str] = field(default_factory=list)
    new_levels: dict[str, list[str]] = field(default_factory=dict)
    gone_levels: dict[str, list[str]] = field(default_factory=dict)
    replaced_baselines: dict[str, list[str]] = field(default_factory=dict)
    beyond_knots: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Provenance:
    """The data source of a fit, and the sums that a refit reuses."""

    # The arguments of `bigglm.dataset` as plain data, without secrets. A frame has no paths.
    dataset_arguments: Mapping[str, Any]
    inputs: tuple[InputFile, ...]
    # Without its pilot sample.
    profile: DataProfile
    null_coef: Floats
    # Of the model and the null model at their optima, if these can replace the rows in a refit.
    information_matrices: tuple[Information, Information] | None
    changes: Changes | None = None
    # False if the sums come from a release that read some files differently.
    has_current_sums: bool = True
    secrets: Secrets = field(default_factory=Secrets, repr=False)
