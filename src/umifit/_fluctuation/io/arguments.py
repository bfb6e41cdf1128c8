"""The arguments of a fluctuation fit, with the defaults that all public functions share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage.accessors import Key
from umifit._core.utils.arrays import Seed
from umifit._core.utils.messages import format_suggestion
from umifit._fluctuation.posterior import Prior

from . import keys

type AssayInput = Sequence[Any] | np.ndarray | pd.Series | pd.DataFrame | AnnData
type GroupByArgument = Key | Sequence[Key] | None
type PerCultureArgument = float | Key | Sequence[float] | np.ndarray | pd.Series | None

EQUAL_FINAL_CELLS = "equal"  # the value of `final_cells` that ignores the cell numbers
ESTIMATE_FITNESS = "estimate"  # the value of `fitness` that makes it a free parameter


@dataclass(frozen=True, kw_only=True)
class FitArguments:
    """The unvalidated arguments that determine a fit, as :func:`umifit.tl.fit_fluctuation` documents them."""

    mutants: Key = keys.MUTANTS_COLUMN
    groupby: GroupByArgument = None
    method: str = "ml"
    plating: PerCultureArgument = None
    final_cells: PerCultureArgument = None
    censor_at: PerCultureArgument = None
    fitness: PerCultureArgument = 1.0
    death: float = 0.0
    cv: float = 0.0
    prior: Prior | None = None
    layer: Key | None = None
    rng: Seed = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Return the defaults updated with the keyword arguments `options`. Raise `TypeError` for an unknown name."""
        known_names = [field.name for field in fields(cls)]
        for name in options:
            if name not in known_names:
                raise TypeError(
                    f"{name}= is not a fitting option of umifit.tl.fit_fluctuation. "
                    f"{format_suggestion(name, known_names)}"
                )
        return cls(**options)

    @property
    def per_culture(self) -> dict[str, PerCultureArgument]:
        """The arguments that can have a value for each culture, by name."""
        return {name: getattr(self, name) for name in ("plating", "final_cells", "censor_at", "fitness")}

    @property
    def stored_params(self) -> dict[str, Any]:
        """The arguments that are recorded with the results in an AnnData, by name."""
        return {name: value for name, value in vars(self).items() if name not in {"mutants", "rng"}}


DEFAULTS = FitArguments()
