"""scikit-learn estimators that delegate to `bigglm.fit` and `Model.predict`."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bigglm.api import fit
from bigglm.core.arrays import Floats
from bigglm.core.control import Control
from bigglm.errors import UsageError
from bigglm.families.base import Family
from bigglm.families.links import Link
from bigglm.families.registry import parse_family
from bigglm.spec.penalties import ElasticNet

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_array, check_consistent_length, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:
    raise UsageError(
        "bigglm.sklearn needs scikit-learn. Install bigglm with its [sklearn] extra."
    ) from None

_RESPONSE, _WEIGHT = "_response", "_weight"


class InputError(UsageError, ValueError):
    """Invalid `X`, `y` or `sample_weight`. It is a `ValueError`, as scikit-learn expects."""


class _GLM(BaseEstimator):  # type: ignore[misc]
    family: str | Family | None

    def __init__(
        self,
        family: str | Family | None = None,
        link: str | Link | None = None,
        *,
        formula: str = ".",
        fit_intercept: bool = True,
        alpha: float | str = 0.0,
        l1_ratio: float = 1.0,
        standardize: bool = True,
        unseen: str = "error",
        client: Any = None,
        control: Control | None = None,
    ) -> None:
        self.family, self.link, self.formula = family, link, formula
        self.fit_intercept, self.standardize = fit_intercept, standardize
        self.alpha, self.l1_ratio, self.unseen = alpha, l1_ratio, unseen
        self.client, self.control = client, control

    def _validate_features(self, X: Any, reset: bool) -> pd.DataFrame:
        """Return `X` as a DataFrame. Dtypes are preserved, so text and categories are factors."""
        is_frame = isinstance(X, pd.DataFrame)
        X = validate_data(self, X, reset=reset, skip_check_array=is_frame, accept_sparse="csc")
        if sparse.issparse(X):
            X = _densify_matrix(X)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(X.shape[1])])
        frame = pd.DataFrame(X, copy=False).set_axis(names, axis=1).reset_index(drop=True)
        for name, dtype in frame.dtypes.items():
            if isinstance(dtype, pd.SparseDtype):
                frame[name] = np.asarray(frame[name])
        return frame

    def _validate_target(self, X: pd.DataFrame, y: Any, dtype: str | None) -> Any:
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None.")
        y = check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
        check_consistent_length(X, y)
        return column_or_1d(y, warn=True)

    def _fit_model(self, frame: pd.DataFrame, y: Any, weights: Any, family: str | Family) -> None:
        if reserved_names := {_RESPONSE, _WEIGHT} & set(frame.columns):
            raise InputError(
                f"Rename the column {reserved_names.pop()!r} of X: the name is reserved."
            )
        formula, added_columns = f"`{_RESPONSE}` ~ {self.formula}", {_RESPONSE: y}
        if weights is not None:
            weights = check_array(weights, ensure_2d=False, input_name="sample_weight")
            if weights.shape != y.shape or not weights.any():
                raise InputError("sample_weight needs one weight for each row, and not all zero.")
            formula, added_columns = f"{formula} - `{_WEIGHT}`", added_columns | {_WEIGHT: weights}
        penalty = ElasticNet(self.alpha, self.l1_ratio, self.standardize)
        self.model_ = fit(
            formula + ("" if self.fit_intercept else " - 1"),
            frame.assign(**added_columns),
            family=family,
            link=self.link,
            weights=None if weights is None else f"`{_WEIGHT}`",
            missing="error",
            penalty=penalty if penalty.alpha else None,
            client=self.client,
            control=self.control,
        )

    def _extract_coefficients(self) -> tuple[Floats, Floats]:
        """Return the slopes and intercept of each linear predictor, with 0 if aliased."""
        result = self.model_.result
        coef = np.nan_to_num(result.coef)
        predictor_coef = np.stack(
            [coefficient_map @ coef for coefficient_map in result.predictors_design.maps]
        )
        slope_start = int(result.design.formula.has_intercept)
        return predictor_coef[:, slope_start:], predictor_coef[:, :slope_start].sum(axis=1)

    def _predict_mean(self, X: Any) -> Floats:
        check_is_fitted(self)
        frame = self._validate_features(X, reset=False)
        predictions = self.model_.predict(
            frame, unseen=self.unseen, client=self.client, control=self.control
        )
        return np.array(predictions, float)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _densify_matrix(matrix: Any) -> Any:
    """Return a column-major array. Indicator columns take one byte for each entry."""
    matrix = matrix.copy()
    matrix.sum_duplicates()
    is_indicator = np.isin(matrix.data, (0, 1)).all()
    return (matrix.astype(np.int8) if is_indicator else matrix).toarray(order="F")


class GLMRegressor(RegressorMixin, _GLM):  # type: ignore[misc]
    """A scikit-learn regressor that fits a generalized linear model.

    Parameters
    ----------
    family : str or Family, optional
        Response distribution, as for `bigglm.fit`. The default is ``"gaussian"``.
    link : str or Link, optional
        Link function, as for `bigglm.fit`. The default is the family's.
    formula : str, default "."
        Right-hand side of the formula, in the column names of `X`. The columns of an array are
        named ``x0``, ``x1`` and so on.
    fit_intercept : bool, default True
        Whether the model has an intercept.
    alpha : float or str, default 0.0
        Elastic net penalty weight, as for `bigglm.ElasticNet`; ``"cv"`` selects it by
        cross-validation. Zero means no penalty.
    l1_ratio : float, default 1.0
        Fraction of the penalty that is L1: 1 is the lasso and 0 is ridge regression.
    standardize : bool, default True
        Whether the penalty applies to the coefficients of standardized columns.
    unseen : {"error", "nan", "baseline"}, default "error"
        Handling of unseen factor levels, as for `bigglm.Model.predict`.
    client : str, False or None, default None
        As for `bigglm.fit`. Pass a scheduler address, because a ``distributed.Client`` cannot be
        cloned.
    control : Control, optional
        Execution settings, as for `bigglm.fit`.

    Attributes
    ----------
    model_ : Model
        The fitted `bigglm.Model`, which provides tables and tests.
    n_features_in_ : int
        Number of features in `fit`.
    feature_names_in_ : ndarray of str
        Column names in `fit`. Defined only if `X` had string column names.
    coef_ : ndarray of shape (n_columns,)
        Coefficients of the design columns, excluding the intercept. 0 if aliased.
    intercept_ : float
        The intercept, or 0 if the model has none.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Text and categorical columns of a DataFrame are factors.
        y : array-like of shape (n_samples,)
            Numeric response.
        sample_weight : array-like of shape (n_samples,), optional
            Prior weights.

        Returns
        -------
        GLMRegressor
            This estimator.

        Raises
        ------
        ValueError
            If the input is invalid or has missing values, or the family is multinomial or ordinal.
        ConvergenceError
            If the optimizer does not converge.
        """
        frame, family_argument = self._validate_features(X, reset=True), self.family or "gaussian"
        family = parse_family(family_argument)[0]
        if family.has_classes:
            raise InputError(f"The {family} family needs GLMClassifier.")
        self._fit_model(
            frame, self._validate_target(frame, y, "numeric"), sample_weight, family_argument
        )
        (self.coef_,), (self.intercept_,) = self._extract_coefficients()
        return self

    def predict(self, X: Any) -> Floats:
        """Predict the mean response.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Text and categorical columns of a DataFrame are factors.

        Returns
        -------
        ndarray of shape (n_samples,)
            The means. NaN for a row that is not estimable or has a missing value.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid or has an unseen level.
        """
        return self._predict_mean(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return D², the fraction of the family's deviance that the model explains.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Text and categorical columns of a DataFrame are factors.
        y : array-like of shape (n_samples,)
            Observed response.
        sample_weight : array-like of shape (n_samples,), optional
            Prior weights.

        Returns
        -------
        float
            1 - deviance / the deviance of the weighted mean of `y`. For the Gaussian family, R².

        Raises
        ------
        ValueError
            If `y` is outside the family's support, or `X` is invalid as for `predict`.
        """
        prediction, family = self.predict(X), self.model_.family
        response = self._validate_target(X, y, "numeric").astype(float)
        if family.support.excludes(response).any():
            raise InputError(f"The {family} family requires {family.support.describe('y')}.")
        if sample_weight is not None:
            sample_weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
            check_consistent_length(response, sample_weight)
        null_prediction = np.full_like(response, np.average(response, weights=sample_weight))
        with np.errstate(divide="ignore", invalid="ignore"):
            deviance, null_deviance = (
                np.average(family.unit_deviance(response, mean), weights=sample_weight)
                for mean in (prediction, null_prediction)
            )
        if np.ptp(response) == 0 and not np.isnan(deviance):
            # The ratio is undefined; this is the convention of scikit-learn's r2_score.
            return float(deviance == 0)
        return float(1 - deviance / null_deviance)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        family = parse_family(self.family or "gaussian")[0].get_initial_family()
        tags.target_tags.positive_only = family.support.low >= 0
        return tags


class GLMClassifier(ClassifierMixin, _GLM):  # type: ignore[misc]
    """A scikit-learn classifier that fits a binomial, multinomial or ordinal model.

    Parameters
    ----------
    family : str or Family, optional
        The default is ``"binomial"`` for two classes and ``"multinomial"`` for more. ``"ordinal"``
        needs `y` to be numeric or an ordered pandas Categorical.
    link : str or Link, optional
        Link function, as for `bigglm.fit`. The default is the family's.
    formula : str, default "."
        Right-hand side of the formula, in the column names of `X`. The columns of an array are
        named ``x0``, ``x1`` and so on.
    fit_intercept : bool, default True
        Whether the model has an intercept.
    alpha : float or str, default 0.0
        Elastic net penalty weight, as for `bigglm.ElasticNet`; ``"cv"`` selects it by
        cross-validation. Zero means no penalty.
    l1_ratio : float, default 1.0
        Fraction of the penalty that is L1: 1 is the lasso and 0 is ridge regression.
    standardize : bool, default True
        Whether the penalty applies to the coefficients of standardized columns.
    unseen : {"error", "nan", "baseline"}, default "error"
        Handling of unseen factor levels, as for `bigglm.Model.predict`.
    client : str, False or None, default None
        As for `bigglm.fit`. Pass a scheduler address, because a ``distributed.Client`` cannot be
        cloned.
    control : Control, optional
        Execution settings, as for `bigglm.fit`.

    Attributes
    ----------
    model_ : Model
        The fitted `bigglm.Model`, which provides tables and tests.
    n_features_in_ : int
        Number of features in `fit`.
    feature_names_in_ : ndarray of str
        Column names in `fit`. Defined only if `X` had string column names.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    coef_ : ndarray of shape (n_classes - 1, n_columns)
        Coefficients of the design columns for each class except the first, or for each ordinal
        threshold. 0 if aliased.
    intercept_ : ndarray of shape (n_classes - 1,)
        The intercept of each linear predictor.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Text and categorical columns of a DataFrame are factors.
        y : array-like of shape (n_samples,)
            Class labels.
        sample_weight : array-like of shape (n_samples,), optional
            Prior weights.

        Returns
        -------
        GLMClassifier
            This estimator.

        Raises
        ------
        ValueError
            If the input is invalid or has missing values, `y` has only one class, or the family
            does not support its classes.
        ConvergenceError
            If the optimizer does not converge.
        """
        frame, target_dtype = self._validate_features(X, reset=True), getattr(y, "dtype", None)
        y = self._validate_target(frame, y, None)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if (class_count := len(self.classes_)) < 2:
            raise InputError("y has only one class, and a classifier needs two or more.")
        family_argument = self.family or ("binomial" if class_count == 2 else "multinomial")
        family = parse_family(family_argument)[0]
        if not family.has_classes and not (family.counts_trials and class_count == 2):
            raise InputError(f"family={family} does not support {class_count} classes.")
        # The model's code for each entry of `classes_`.
        self._class_codes = np.arange(class_count)
        if family.is_ordered:
            if isinstance(target_dtype, pd.CategoricalDtype) and target_dtype.ordered:
                self._class_codes = (
                    pd.Categorical(self.classes_, dtype=target_dtype).codes.argsort().argsort()
                )
            elif self.classes_.dtype.kind not in "biuf":
                raise InputError("An ordinal y must be numbers, or an ordered pandas Categorical.")
        self._fit_model(frame, self._class_codes[codes], sample_weight, family_argument)
        self.coef_, self.intercept_ = self._extract_coefficients()
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Predict the class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Text and categorical columns of a DataFrame are factors.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Probabilities in the order of `classes_`. NaN for a row that is not estimable or has a
            missing value.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid or has an unseen level.
        """
        probabilities = self._predict_mean(X)
        if probabilities.ndim == 1:
            return np.column_stack([1 - probabilities, probabilities])
        # A class whose rows all had zero weight is not in the model.
        table = pd.DataFrame(probabilities, columns=list(map(int, self.model_.classes or ())))
        return np.array(table.reindex(columns=self._class_codes, fill_value=0.0))

    def predict(self, X: Any) -> Any:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Features. Text and categorical columns of a DataFrame are factors.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.

        Raises
        ------
        ValueError
            If a row's probabilities are NaN, or as for `predict_proba`.
        """
        probabilities = self.predict_proba(X)
        if np.isnan(probabilities).any():
            raise InputError(
                "Some rows of X have no class: they have a missing value or an unseen level, or "
                "are not estimable from the fitted rows. With collinear features, set alpha > 0."
            )
        return self.classes_[probabilities.argmax(axis=1)]
