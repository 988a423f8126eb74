"""Keeping a single row or cell, such as a typing error or a sensor's fault, from deciding a fit.

A sum over n rows varies by about sqrt(n) rows' worth, so whatever exceeds that is wild. The limit
rises with n, and so spares the long tails of ordinary data.
"""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pyro_mmlda.data.matrices import (
    Array,
    Matrix,
    by_block,
    column_holes,
    column_range,
    dense,
    flat,
    row_totals,
)
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.sample import collect
from pyro_mmlda.data.schema import Schema

_LEAST_LIMIT = 10.0
_MOST_WILD_CELLS = 3
"""In one column. More than these may be a rare class."""
_N_GROUPS, _GROUP_ROWS = 2 * _MOST_WILD_CELLS + 1, 200


@dataclass(frozen=True)
class UsualCounts:
    length: float
    """A row's total."""
    peak: float
    """A row's largest count."""

    @classmethod
    def of(cls, matrix: Matrix) -> "UsualCounts":
        return cls(_robust_mean(row_totals(matrix)), _robust_mean(_row_peaks(flat(matrix))))

    def tame(self, owner: str, table: Matrix, observed: Array, limit: float) -> Matrix:
        """Clip any count that towers over its row, and then scale down any very long row."""
        lengths, peaks = row_totals(table), _row_peaks(table)
        fitting = self.peak * np.maximum(1, (lengths - peaks) / self.length)
        if len(rows := np.flatnonzero(peaks > limit * fitting)):
            rows, columns = _lone(rows, np.ravel(table[rows].argmax(1)))
            table = _replaced(owner, table, rows, columns, fitting[rows])
            lengths[rows] += fitting[rows] - peaks[rows]
        sizes = lengths / self.length
        if not len(rows := np.flatnonzero(sizes > limit)):
            return table
        _tell(owner, f"row {sizes.argmax()} is {sizes.max():,.0f} times as long as usual", rows)
        # The further past the limit, the less a row is believed, down to an ordinary row's say.
        factors = np.ones(len(sizes), np.float32)
        factors[rows] = np.maximum(1, limit**2 / sizes[rows]) / sizes[rows]
        if isinstance(table, np.ndarray):
            return table * factors[:, None]
        values = table.data * np.repeat(factors, np.diff(table.indptr))
        return type(table)((values, table.indices, table.indptr), table.shape)


@dataclass(frozen=True)
class UsualReals:
    low: Array
    high: Array

    @classmethod
    def of(cls, name: str, data: MultimodalData) -> "UsualReals":
        rows = _spread_out(np.flatnonzero(data.observed[name]))
        sample = flat(collect(data.select([name]), rows).matrices[name])
        ranges = _usual_range(sample)
        for column in np.flatnonzero(column_holes(sample)):
            values = dense(sample[:, [column]])
            known = values[~np.isnan(values[:, 0])]
            # A column of which nothing is known passes for a constant one, which has no limits.
            ranges[:, [column]] = _usual_range(known) if len(known) else 1.0
        return cls(*ranges)

    def tame(self, owner: str, table: Matrix, observed: Array, limit: float) -> Matrix:
        """Clip any value that lies far outside its column's range."""
        low, high = self.low, self.high
        reach = self._reach(limit)
        reach = np.where(reach > 0, reach, np.inf)
        least, most = low - reach, high + reach

        def find(rows: slice) -> Array:
            if isinstance(block := table[rows], np.ndarray):
                cells = np.argwhere((block < least) | (block > most))
            else:
                x = block.tocoo()
                cells = np.stack(x.coords, 1)[(x.data < least[x.col]) | (x.data > most[x.col])]
            return cells + np.array([rows.start, 0])

        cells = np.concatenate(by_block(table, find))
        rows, columns = _lone(*cells[observed[cells[:, 0]]].T)
        clipped = dense(table[rows, columns]).clip(low[columns], high[columns])
        return _replaced(owner, table, rows, columns, clipped)

    def _reach(self, limit: float) -> Array:
        """How far outside its range each column's values may lie."""
        low, high = self.low, self.high
        # Columns that begin at 0 are counts or the like, in which a rare feature comes in bursts.
        return limit * np.where(low == 0, high.max(initial=0, where=low == 0), high - low)


@dataclass(frozen=True)
class UsualCovariate(UsualReals):
    @classmethod
    def of(cls, name: str, data: MultimodalData) -> "UsualCovariate":
        return cls(*_usual_range(_spread_out(_numbers(data.tables[name]))))

    def tame_frame(self, owner: str, frame: pd.DataFrame, limit: float) -> pd.DataFrame:
        numbers = _numbers(frame)
        tamed, frame = self.tame(owner, numbers, np.ones(len(frame), bool), limit), frame.copy()
        for column in np.flatnonzero((tamed != numbers).any(0)):
            frame[column] = tamed[:, column]
        return frame

    def _reach(self, limit: float) -> Array:
        # A value's say in an effect grows with the square of its distance from the rest.
        return math.sqrt(limit) * (self.high - self.low)


@dataclass(frozen=True)
class Usual:
    """What ordinary training rows look like, measured so that a few wild ones change nothing."""

    modalities: dict[str, UsualCounts | UsualReals]
    covariates: dict[str, UsualCovariate] = field(default_factory=dict)

    @classmethod
    def of(cls, data: MultimodalData, schema: Schema) -> "Usual":
        return cls(
            {
                name: UsualReals.of(name, data)
                if schema.kinds[name] == "real"
                else UsualCounts.of(matrix)
                for name, matrix in data.matrices.items()
            },
            {name: UsualCovariate.of(name, data) for name in schema.covariates.with_effects()},
        )

    def tame(self, data: MultimodalData, n_rows: int) -> MultimodalData:
        """`data`, as part of `n_rows` in all. Only a matrix that must change is copied."""
        tamed, limit = data.select(data.matrices), max(_LEAST_LIMIT, math.sqrt(n_rows))
        for name, matrix in data.matrices.items():
            if name in self.modalities:
                owner, observed = f"modality {name!r}", data.observed[name]
                table = self.modalities[name].tame(owner, flat(matrix), observed, limit)
                tamed.matrices[name] = table.reshape(matrix.shape)
        tamed.tables = data.tables | {
            name: usual.tame_frame(f"covariate {name!r}", data.tables[name], limit)
            for name, usual in self.covariates.items()
            if name in data.tables
        }
        return tamed


def _numbers(checked: pd.DataFrame) -> Array:
    """A covariate's columns, with zeros for any of categories."""
    columns = (x if x.dtype == float else np.zeros(len(x)) for _, x in checked.items())
    return np.column_stack(list(columns))


def _spread_out(rows: Array) -> Array:
    """As many of the rows as the groups need."""
    return rows[:: math.ceil(len(rows) / (_N_GROUPS * _GROUP_ROWS))]


def _usual_range(sample: Matrix) -> Array:
    """The median range of several groups of rows, of which wild cells spoil only a few."""
    n_groups = min(_N_GROUPS, max(1, sample.shape[0] // 4))
    return np.median([column_range(sample[n::n_groups]) for n in range(n_groups)], 0)


def _robust_mean(sizes: Array) -> float:
    if not len(sizes := sizes[sizes > 0]):
        return 1.0
    return float(sizes.clip(max=4 * np.quantile(sizes, 0.9, method="lower")).mean())


def _row_peaks(table: Matrix) -> Array:
    peaks = by_block(table, lambda rows: dense(table[rows].max(1)).ravel())
    return np.concatenate(peaks, dtype=float)


def _lone(rows: Array, columns: Array) -> tuple[Array, Array]:
    kept = np.bincount(columns)[columns] <= _MOST_WILD_CELLS
    return rows[kept], columns[kept]


def _replaced(owner: str, table: Matrix, rows: Array, columns: Array, values: Array) -> Matrix:
    if not len(rows):
        return table
    row, column, table = rows[0], columns[0], table.astype(float)
    _tell(owner, f"{table[row, column]:g} at row {row}, column {column} is far from the rest", rows)
    table[rows, columns] = values
    return table


def _tell(owner: str, finding: str, rows: Array) -> None:
    n_rows = len(np.unique(rows))
    warnings.warn(
        f"In {owner}, {finding}. The fit limits the influence of "
        f"{'that row' if n_rows == 1 else f'{n_rows} such rows'}. Check whether the data is right.",
        stacklevel=2,
    )
