"""`RaCOClassifier`: private training under rate constraints, as a scikit-learn estimator."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from flower_raco.api.features import Features, as_job_table
from flower_raco.api.fit import fit
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import PrivacyWarning, UserError, suggestion
from flower_raco.core.base.settings import in_plain_python
from flower_raco.core.records.cells import as_frame, stored_values
from flower_raco.core.spec.clusters import ClusterColumn
from flower_raco.core.spec.strata import SITE
from flower_raco.core.spec.weight import Weight
from flower_raco.job.costs import Costs
from flower_raco.job.job import as_constraint

_LABEL = "the label"
"""The name of the label's column in the job."""
_WEIGHT = "the weight"
"""The name of the column of `sample_weight` in the job."""
_CONDITION = (
    "The bounds, categories, classes or groups that were read from the data are public knowledge."
)
"""The report's caveat on the guarantee if one of those settings came from the data."""


@dataclass(kw_only=True, eq=False, repr=False)
class RaCOClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A differentially private classifier under rate constraints, for a single table.

    A rate constraint bounds a rate of the predictions, such as the gap in positive rates between
    groups.

    Features may be numbers, booleans or categories. Give `bounds`, `categories`, `classes` and
    `groups` from public knowledge. Whatever is needed and missing is read from the data with a
    `PrivacyWarning`, and the privacy guarantee does not cover the values read.

    Args:
        epsilon: The privacy cost of each call of `fit`. The costs of several calls add up.
        delta: The delta of each call's (epsilon, delta) guarantee.
        constraints: One constraint or a list. Each is an object such as `EqualizedOdds`, or the
            name of a kind such as "equalized_odds", which applies to all the sensitive features.
        bound: The limit, such as the largest allowed gap, of each constraint that is given by name.
        costs: What each mistake costs, as a `Costs` or a dict with its keys, or as a matrix with a
            row for each label and a column for each prediction, in the order of `classes`.
            `predict` then minimises the expected cost.
        bounds: The limits of the numeric features, as a dict from a feature's name or index to its
            (low, high). Or one (low, high) of two numbers or two arrays, which have an entry for
            each numeric feature, or for each feature of any kind. Booleans need no bounds.
        categories: The categories of the categorical features, as a dict from a feature's name or
            index to a list, or as one list for each categorical feature in order. A numeric column
            that the dict names is categorical too. Blank and unlisted values share one feature.
        monotone: A dict from a feature's name or index to "increasing" or "decreasing": the only
            way that the second class's probability may move as that feature goes up.
        classes: The classes. With two, the second is the positive class, as in a job file.
        groups: The categories of the sensitive feature. For several sensitive features, a list
            of such lists, or a dict keyed by each feature's name or index.
        max_weight: The largest `sample_weight`, from public knowledge. With weights, `fit` needs
            it, and clamps larger ones to it. The noise grows in proportion to it.
        model: A torch module, a function that returns one, or a job's `[model]` section as a dict.
        strategy: The training settings: a job file's `[strategy]` section as a dict.
        device: Where to compute: "auto", "cpu", "cuda" or "cuda:N".
        random_state: Makes the fit repeatable, and so not private.

    Attributes:
        classes_: The classes in sorted order, which is also the order of `predict_proba`'s columns.
        run_: The fitted `Run`, with the model and its report.

    Examples:
        >>> from flower_raco import RaCOClassifier, load_adult
        >>> training, test = load_adult()
        >>> features = ["age", "education_num"]
        >>> model = RaCOClassifier(
        ...     constraints="demographic_parity",
        ...     bounds=([17, 1], [90, 16]),
        ...     classes=["<=50K", ">50K"],
        ...     groups=["Female", "Male"],
        ...     random_state=0,  # Leave this out for a private model.
        ... )
        >>> model = model.fit(training[features], training["income"], training["sex"])
        >>> round(model.score(test[features], test["income"]), 2)
        0.78
    """

    epsilon: float = 1.0
    delta: float = 1e-5
    constraints: Any = ()
    bound: float = 0.05
    costs: Costs | Mapping[str, Any] | ArrayLike | None = None
    bounds: tuple[ArrayLike, ArrayLike] | Mapping[Any, tuple[float, float]] | None = None
    categories: Mapping[Any, Sequence[Any]] | Sequence[Sequence[Any]] | None = None
    monotone: Mapping[Any, str] | None = None
    classes: ArrayLike | None = None
    groups: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    max_weight: float | None = None
    model: Any = None
    strategy: Mapping[str, Any] | None = None
    device: str = "auto"
    random_state: Any = None

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sensitive_features: Any = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train the model, at a privacy cost of (epsilon, delta) for each call.

        Args:
            X: The features, as an array or a pandas or polars frame with one row for each record.
                Values may be missing. A column is categorical if `categories` names it, it has a
                categorical dtype, or it holds text other than numbers.
            y: Each row's class.
            sensitive_features: One or more columns that define the constraints' groups, including
                any that a constraint is `within`. The model does not see them.
            sample_weight: How much each row counts in the loss and in every rate. Weights that were
                computed from these rows are outside the privacy guarantee.

        Returns:
            The fitted estimator.

        Raises:
            UserError: If there is only one class, a setting is invalid, a constraint needs
                `sensitive_features` and none are given, or `sample_weight` lacks `max_weight`.
        """
        labels = validate_data(self, y=y)
        cells = self._validated(X, reset=True)
        check_consistent_length(cells, labels)
        check_classification_targets(labels)
        given = np.asarray(labels if self.classes is None else self.classes).ravel()
        self.classes_, first_indices = np.unique(given, return_index=True)
        declared = self.classes_ if self.classes is None else given[np.sort(first_indices)]
        if len(self.classes_) < 2:
            raise UserError("there is only one class; a classifier needs two")
        features = Features(cells, self.bounds, self.categories, self.monotone)
        sensitive = self._sensitive(sensitive_features)
        check_consistent_length(labels, *sensitive.values())
        columns = {**features.columns, **self._group_columns(sensitive)}
        data: dict[str, Any] = {"label": _LABEL, "classes": declared.tolist(), "columns": columns}
        table = features.table.assign(**sensitive, **{_LABEL: labels})
        if sample_weight is not None:
            data["weight"], table[_WEIGHT] = self._weight(), _weights_of(sample_weight, len(labels))
        job = {
            "data": data,
            "privacy": {"epsilon": float(self.epsilon), "delta": float(self.delta)},
            "constraints": self._constraints(list(sensitive)),
            "costs": self._costs(),
            "model": {} if self.model is None else self.model,
            "strategy": self.strategy or {},
        }
        state = self.random_state
        seed = None if state is None else check_random_state(state).randint(2**31)
        leaks = self._leaks(features.read_from_data, has_groups=bool(sensitive))
        for leak in leaks:
            warnings.warn(leak, PrivacyWarning, stacklevel=2)
        self.run_ = fit(job, table, seed=seed, device=self.device)
        if leaks:
            self.run_.report |= {"conditional": True, "conditions": [_CONDITION]}
            self.run_.report["warnings"] = [*self.run_.report["warnings"], *leaks]
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return each row's calibrated probabilities, with one column for each of `classes_`.

        Args:
            X: Rows with the features that `fit` was given.
        """
        as_declared = self._predicted(X).drop(columns="prediction").to_numpy()
        in_sorted_order: Floats = as_declared[:, np.argsort(self._class_indices)]
        return in_sorted_order

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return each row's predicted class. Constraints or costs may favour a less likely one.

        Args:
            X: Rows with the features that `fit` was given.
        """
        predicted = self._predicted(X)["prediction"]
        as_declared = pd.Index(self.run_.job.data.classes).get_indexer(pd.Index(predicted))
        predictions: NDArray[Any] = self.classes_[self._class_indices[as_declared]]
        return predictions

    def reasons(self, X: ArrayLike, count: int = 3) -> pd.DataFrame:
        """Return the features that raise each row's score most above an average record's.

        Args:
            X: Rows with the features that `fit` was given.
            count: The number of reasons for each row.

        Returns:
            The columns `reason_1` and so on, as from `Run.predict`. They hold the features' names,
            or their positions if they have none, and are empty where a row has fewer reasons.

        Raises:
            UserError: If the model is a network, or the count is invalid.
        """
        found = self._predicted(X, count).filter(regex="^reason_")
        names = getattr(self, "feature_names_in_", range(len(self.run_.job.data.features)))
        own = dict(zip(self.run_.job.data.features, names, strict=True))
        cells = [[own.get(name) for name in row] for row in found.to_numpy()]
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(cells, index, found.columns, dtype=object)

    @property
    def _class_indices(self) -> NDArray[Any]:
        """The index in `classes_` of each of the job's classes."""
        texts = [str(value) for value in self.classes_.tolist()]
        return np.array([texts.index(str(value)) for value in self.run_.job.data.classes])

    def _predicted(self, X: ArrayLike, reasons: int = 0) -> pd.DataFrame:
        """Return the predictions, followed by the classes' probabilities in the job's order."""
        check_is_fitted(self)
        columns = self.run_.job.data.features.values()
        is_categorical = [bool(column.categories) for column in columns]
        table = as_job_table(self._validated(X, reset=False), is_categorical)
        return self.run_.predict(table, reasons=reasons)

    def _validated(self, X: ArrayLike, reset: bool) -> pd.DataFrame:
        """Return the features as a frame, after recording (`reset`) or checking their names."""
        if isinstance(frame := as_frame(X), pd.DataFrame):  # Keep each column's own dtype.
            validate_data(self, frame, skip_check_array=True, reset=reset)
            return frame.reset_index(drop=True)
        array = validate_data(
            self, X, dtype=None, accept_sparse="csr", ensure_all_finite=False, reset=reset
        )
        if array.dtype.kind == "U":  # NumPy turns every value into text, if a list has any text.
            array = np.asarray(X, dtype=object)
        return pd.DataFrame(array if isinstance(array, np.ndarray) else array.toarray())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _weight(self) -> Weight:
        """Return the job's `data.weight`. Its `max` is never read from the weights themselves."""
        if self.max_weight is None:
            raise UserError(
                "sample_weight needs max_weight, a public bound on the weights, as in "
                "RaCOClassifier(max_weight=10)"
            )
        return Weight.checked({"column": _WEIGHT, "max": self.max_weight}, "max_weight")

    def _leaks(self, of_features: Sequence[str], has_groups: bool) -> list[str]:
        """Return a warning for each setting that was read from the data, even in part."""
        needed = ["classes", *(["groups"] if has_groups else [])]
        why = "was read from the data, which is outside the privacy guarantee"
        missing = [*of_features, *(name for name in needed if getattr(self, name) is None)]
        return [f"`{name}` {why}; give it from public knowledge." for name in missing]

    def _group_columns(self, sensitive: dict[str, pd.Series]) -> dict[str, Any]:
        """Return each sensitive feature's `data.columns` entry, from `groups` or the data."""
        declared: Any = self.groups
        if declared is None:
            found = (cells.drop_duplicates().dropna() for cells in sensitive.values())
            each = [sorted(in_plain_python(list(stored_values(cells))), key=str) for cells in found]
        elif isinstance(declared, Mapping):
            by_name = {_name_of(key): values for key, values in declared.items()}
            if missing := [name for name in sensitive if name not in by_name]:
                raise UserError(f"groups has no {missing[0]!r}; {suggestion(missing[0], by_name)}")
            each = [by_name[name] for name in sensitive]
        else:
            listed = in_plain_python(list(declared))
            is_nested = all(isinstance(own, list | tuple | range) for own in listed)
            is_per_feature = is_nested and len(listed) == len(sensitive)
            each = listed if is_per_feature else [listed] * len(sensitive)
        if any(_names_clusters(values) for values in each):
            raise UserError(
                "RaCOClassifier cannot take clusters as groups; give the result's `job` to `fit`, "
                "which counts the clustering's privacy cost"
            )
        pairs = zip(sensitive, each, strict=True)
        return {name: {"categories": values, "feature": False} for name, values in pairs}

    def _sensitive(self, given: Any) -> dict[str, pd.Series]:
        """Return the sensitive features as columns, by name.

        If there is one sensitive feature and the constraints name one column, the feature gets that
        name. The unnamed columns of an array are named after the keys of `groups`, in order.
        """
        named = {
            name
            for each in self._listed()
            for name in (["a group"] if isinstance(each, str) else as_constraint(each).columns)
        } - {_LABEL, SITE}
        if given is None:
            if named:
                raise UserError(f"a constraint needs {min(named)}; pass sensitive_features to fit")
            return {}
        named.discard("a group")
        columns = given if isinstance(given, Mapping) else pd.DataFrame(as_frame(given))
        # Rows are matched by position, as scikit-learn does, and never by a pandas index.
        cells = [pd.Series(each).reset_index(drop=True) for _, each in columns.items()]
        names: list[Any] = list(columns)
        if len(cells) == len(named) == 1:
            return {named.pop(): cells[0]}
        declared = list(self.groups) if isinstance(self.groups, Mapping) else []
        is_array = names == list(range(len(declared)))
        if is_array and set(map(_name_of, names)) != set(map(_name_of, declared)):
            names = declared
        return dict(zip(map(_name_of, names), cells, strict=True))

    def _costs(self) -> Any:
        """Return the job's `[costs]`, for which `costs` may be a bare matrix."""
        if self.costs is None or isinstance(self.costs, Costs | Mapping):
            return self.costs
        if isinstance(self.costs, pd.DataFrame):
            raise UserError("costs cannot be a data frame; give an array in the order of `classes`")
        return {"matrix": self.costs}

    def _listed(self) -> Sequence[Any]:
        """Return `constraints` as a sequence, even if it is None or a single constraint."""
        given = () if self.constraints is None else self.constraints
        return given if isinstance(given, list | tuple) else [given]

    def _constraints(self, sensitive: list[str]) -> list[Any]:
        """Return the constraints, turning each name into a dict with `sensitive` and `bound`."""
        terms = {"by": sensitive, "bound": float(self.bound)}
        return [{"kind": c, **terms} if isinstance(c, str) else c for c in self._listed()]


def _weights_of(given: ArrayLike, rows: int) -> Floats:
    """Return `sample_weight` as one finite number for each row, none of which is negative."""
    given = np.full(rows, given) if np.isscalar(given) else given
    weights: Floats = check_array(
        given,
        ensure_2d=False,
        dtype=np.float64,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (rows,):
        raise UserError(f"sample_weight has the shape {weights.shape}, but there are {rows:,} rows")
    if not weights.any():
        raise UserError("every sample_weight is zero; at least one row needs a positive weight")
    return weights


def _name_of(column: object) -> str:
    """Return the job's name for a sensitive feature that is given by name or by index."""
    return column if isinstance(column, str) else f"sensitive_feature_{column}"


def _names_clusters(groups: object) -> bool:
    """Return whether an entry of `groups` is a job's column of clusters, and lists no values."""
    folder = groups.get("clusters") if isinstance(groups, Mapping) else None
    return isinstance(groups, ClusterColumn) or isinstance(folder, str | PathLike)
