"""RaCO-DP as a scikit-learn classifier, for one holder's numeric table."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from flower_raco.api.fit import fit
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import PrivacyWarning, UserError, suggestion
from flower_raco.core.base.settings import in_plain_python
from flower_raco.core.records.cells import as_frame, stored
from flower_raco.job.job import as_constraint

_LABEL = "the label"
_NUMBERS = {"dtype": np.float64, "accept_sparse": "csr", "ensure_all_finite": "allow-nan"}
_LEAKED = "What was read from the data, and now stands in the job, is public knowledge."


@dataclass(kw_only=True, eq=False, repr=False)
class RaCOClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A differentially private classifier under rate constraints.

    Args:
        epsilon, delta: The guarantee of each call of `fit`. Calls add up.
        constraints: Constraints, or the name of a kind, such as "equalized_odds", which is then
            taken by all the sensitive features and limited to `bound`.
        bounds: The public (low, high) of the features, as two numbers or two arrays.
        classes: The public classes. With two, the second is the positive one, as in a job file.
            `classes_` and the columns of `predict_proba` are sorted, as in all of scikit-learn.
        groups: The public categories of the sensitive feature, or of each by its name or place.
        model: A torch module, a function that makes one, or a `[model]` table.
        strategy: The `[strategy]` table of a job.
        random_state: Makes the fit repeatable, and so not private.

    Any of `bounds`, `classes` and `groups` that is missing is read from the data, with a
    `PrivacyWarning`. After `fit`, `run_` has the report and the model.
    """

    epsilon: float = 1.0
    delta: float = 1e-5
    constraints: Any = ()
    bound: float = 0.05
    bounds: tuple[ArrayLike, ArrayLike] | None = None
    classes: ArrayLike | None = None
    groups: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    model: Any = None
    strategy: Mapping[str, Any] | None = None
    device: str = "auto"
    random_state: Any = None

    def fit(self, X: ArrayLike, y: ArrayLike, sensitive_features: Any = None) -> Self:
        """Train the model, at a cost of (epsilon, delta) for each call.

        The sensitive features define groups, and are not shown to the model.
        """
        inputs, labels = validate_data(self, X, y, **_NUMBERS)
        check_classification_targets(labels)
        given = np.asarray(labels if self.classes is None else self.classes).ravel()
        self.classes_, firsts = np.unique(given, return_index=True)
        declared = self.classes_ if self.classes is None else given[np.sort(firsts)]
        if len(self.classes_) < 2:
            raise UserError("there is only one class; a classifier needs two")
        table, sensitive = _features(inputs), self._sensitive(sensitive_features)
        check_consistent_length(labels, *sensitive.values())
        columns = {**self._numbers(table), **self._categories(sensitive)}
        job = {
            "data": {"label": _LABEL, "classes": declared.tolist(), "columns": columns},
            "privacy": {"epsilon": float(self.epsilon), "delta": float(self.delta)},
            "constraints": self._constraints(list(sensitive)),
            "model": {} if self.model is None else self.model,
            "strategy": self.strategy or {},
        }
        state = self.random_state
        seed = None if state is None else check_random_state(state).randint(2**31)
        leaks = list(self._leaks(bool(sensitive)))
        for leak in leaks:
            warnings.warn(leak, PrivacyWarning, stacklevel=2)
        table = table.assign(**sensitive, **{_LABEL: labels})
        self.run_ = fit(job, table, seed=seed, device=self.device)
        if leaks:
            self.run_.report |= {
                "conditional": True,
                "conditions": [_LEAKED],
                "warnings": [*self.run_.report["warnings"], *leaks],
            }
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Each row's calibrated chance of each of `classes_`.

        Args:
            X: Rows with the features that `fit` was given.
        """
        as_declared = self._predicted(X).drop(columns="prediction").to_numpy()
        in_sorted_order: Floats = as_declared[:, np.argsort(self._places)]
        return in_sorted_order

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Each row's class, which under constraints need not be its likeliest.

        Args:
            X: Rows with the features that `fit` was given.
        """
        predicted = self._predicted(X)["prediction"]
        as_declared = pd.Index(self.run_.job.data.classes).get_indexer(pd.Index(predicted))
        predictions: NDArray[Any] = self.classes_[self._places[as_declared]]
        return predictions

    @property
    def _places(self) -> NDArray[Any]:
        """Where each of the job's classes stands in `classes_`."""
        texts = [str(value) for value in self.classes_.tolist()]
        return np.array([texts.index(str(value)) for value in self.run_.job.data.classes])

    def _predicted(self, X: ArrayLike) -> pd.DataFrame:
        """The prediction, and then the probabilities of the classes in the job's order."""
        check_is_fitted(self)
        return self.run_.predict(_features(validate_data(self, X, **_NUMBERS, reset=False)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _leaks(self, has_groups: bool) -> list[str]:
        needed = ["bounds", "classes", *(["groups"] if has_groups else [])]
        why = "was read from the data, which is outside the privacy guarantee"
        missing = [name for name in needed if getattr(self, name) is None]
        return [f"`{name}` {why}; give it from public knowledge." for name in missing]

    def _numbers(self, table: pd.DataFrame) -> dict[str, Any]:
        if self.bounds is None:
            lows, highs = table.min().fillna(0), table.max().fillna(0)
            ends: Any = lows, np.where(highs > lows, highs, lows + 1 + lows.abs())
        else:
            ends = self.bounds
        try:
            low, high = (
                np.broadcast_to(np.asarray(end, float), table.shape[1]).tolist() for end in ends
            )
        except (ValueError, TypeError):
            raise UserError(
                "bounds must be (low, high): two numbers, or one of each per feature"
            ) from None
        return {n: {"min": a, "max": b} for n, a, b in zip(table.columns, low, high, strict=True)}

    def _categories(self, sensitive: dict[str, pd.Series]) -> dict[str, Any]:
        declared: Any = self.groups
        if declared is None:
            found = (cells.drop_duplicates().dropna() for cells in sensitive.values())
            each = [sorted(in_plain_python(list(stored(cells))), key=str) for cells in found]
        elif isinstance(declared, Mapping):
            by_name = {_name_of(key): values for key, values in declared.items()}
            if missing := [name for name in sensitive if name not in by_name]:
                raise UserError(f"groups has no {missing[0]!r}; {suggestion(missing[0], by_name)}")
            each = [by_name[name] for name in sensitive]
        else:
            listed = in_plain_python(list(declared))
            is_nested = all(isinstance(own, list | tuple | range) for own in listed)
            each = (
                listed if is_nested and len(listed) == len(sensitive) else [listed] * len(sensitive)
            )
        pairs = zip(sensitive, each, strict=True)
        return {name: {"categories": values, "feature": False} for name, values in pairs}

    def _sensitive(self, given: Any) -> dict[str, pd.Series]:
        """The sensitive features by name.

        A single one takes the name that the constraints use, and an array's columns take the names
        in `groups`, in order.
        """
        named = {
            name
            for each in self._listed()
            for name in (["a group"] if isinstance(each, str) else as_constraint(each).columns)
        } - {_LABEL}
        if given is None:
            if named:
                raise UserError(f"a constraint is by {min(named)}; pass sensitive_features to fit")
            return {}
        named.discard("a group")
        columns = given if isinstance(given, Mapping) else pd.DataFrame(as_frame(given))
        # Rows are matched by their place, as in all of scikit-learn, and never by an index.
        cells = [pd.Series(each).reset_index(drop=True) for _, each in columns.items()]
        names: list[Any] = list(columns)
        if len(cells) == len(named) == 1:
            return {named.pop(): cells[0]}
        declared = list(self.groups) if isinstance(self.groups, Mapping) else []
        is_array = names == list(range(len(declared)))
        if is_array and set(map(_name_of, names)) != set(map(_name_of, declared)):
            names = declared
        return dict(zip(map(_name_of, names), cells, strict=True))

    def _listed(self) -> Sequence[Any]:
        given = () if self.constraints is None else self.constraints
        return given if isinstance(given, list | tuple) else [given]

    def _constraints(self, sensitive: list[str]) -> list[Any]:
        terms = {"by": sensitive, "bound": float(self.bound)}
        return [{"kind": c, **terms} if isinstance(c, str) else c for c in self._listed()]


def _name_of(column: object) -> str:
    return column if isinstance(column, str) else f"sensitive_feature_{column}"


def _features(inputs: Any) -> pd.DataFrame:
    dense = inputs if isinstance(inputs, np.ndarray) else inputs.toarray()
    return pd.DataFrame(dense).add_prefix("feature ")
