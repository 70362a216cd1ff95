"""Generate one SQL expression that equals `predict(unseen="nan")`."""

import contextlib

from bigglm.errors import UsageError, format_list, require_choice
from bigglm.export.sql.dialects import ENGINES
from bigglm.families.links import IDENTITY
from bigglm.fitting.result import FitResult
from bigglm.linalg.estimability import ROW_TOLERANCE
from bigglm.prediction.estimability import compute_row_probes
from bigglm.prediction.predictor import Predictor
lazy from bigglm.export.sql.builder import Value, Writer

MAX_NODES = 2_000_000


def generate_sql(
    result: FitResult, dialect: str, offset: bool, prediction_type: str, outcome: object = None
) -> str:
    require_choice("dialect", dialect, ENGINES)
    predictor = Predictor.from_result(result, prediction_type, "nan", offset)
    outcome_index = _resolve_outcome_index(result, prediction_type, outcome)
    try:
        import sqlglot  # noqa: F401
    except ImportError:
        raise UsageError(
            "Writing SQL needs sqlglot. Install bigglm with its [sql] extra."
        ) from None
    from bigglm.export.sql.builder import Writer, count_nodes

    writer = Writer(ENGINES[dialect], predictor.columns)
    with contextlib.suppress(RecursionError):
        tree = _restrict_to_estimable(
            _build_score(result, predictor, writer, outcome_index), result, predictor
        ).sql
        if count_nodes(tree, MAX_NODES) < MAX_NODES:
            return str(tree.sql(writer.dialect))
    raise UsageError(
        f"The model is nested too deeply for SQL, or takes more than {MAX_NODES:,} operations. "
        "Make the inner expressions of its formula columns of the data, and fit on those."
    )


def _resolve_outcome_index(result: FitResult, prediction_type: str, outcome: object) -> int:
    """Return the index of the class, or on the link scale of its linear predictor."""
    family = result.spec.family
    if not (family.has_classes and result.response_levels):
        if outcome is not None:
            raise UsageError("Only a multinomial or ordinal model takes an outcome. Leave it out.")
        return 0
    labels = result.response_levels.labels
    if prediction_type == "link":
        labels = labels[:-1] if family.is_ordered else labels[1:]
    if outcome is None:
        raise UsageError(
            f"One SQL expression scores one class. Choose it with outcome= (--outcome) from "
            f"{format_list(labels)}."
        )
    label = f"{outcome:.15g}" if isinstance(outcome, float) else str(outcome)
    require_choice(
        "outcome on the link scale:" if prediction_type == "link" else "outcome", label, labels
    )
    return labels.index(label)


def _restrict_to_estimable(score: Value, result: FitResult, predictor: Predictor) -> Value:
    """Return `score` with NULL on the rows that the fitted data does not identify."""
    from bigglm.export.sql.predictor import LinearPredictor

    if probes := compute_row_probes(result):
        linear_predictor = LinearPredictor(result, predictor, score.writer)
        for probe in probes:
            score = score.where(abs(linear_predictor(probe, with_offsets=False)) <= ROW_TOLERANCE)
    return score


def _build_score(
    result: FitResult, predictor: Predictor, writer: Writer, outcome_index: int
) -> Value:
    from bigglm.export.sql.categorical import (
        build_multinomial_probability,
        build_ordinal_probability,
    )
    from bigglm.export.sql.predictor import LinearPredictor, apply_inverse_link

    linear_predictor = LinearPredictor(result, predictor, writer)
    coefs = [
        coefficient_map @ result.coefficients.centred
        for coefficient_map in result.predictors_design.maps
    ]
    if not (predictor.categorical_likelihood and predictor.link):
        return apply_inverse_link(
            predictor.link or IDENTITY, linear_predictor(coefs[outcome_index])
        )
    if predictor.categorical_likelihood.family.is_ordered:
        thresholds = result.coefficients.centred[: len(coefs)]
        return build_ordinal_probability(
            predictor.link, linear_predictor(coefs[0]), thresholds, outcome_index
        )
    return build_multinomial_probability(predictor.link, linear_predictor, coefs, outcome_index)
