"""Log records of a fit."""

import logging

import numpy as np
import pandas as pd

import bigglm


def fit_counts():
    x = np.linspace(0, 1, 200)
    frame = pd.DataFrame({"x": x, "y": np.random.default_rng(0).poisson(np.exp(x))})
    return bigglm.fit("y ~ x", frame, family="poisson")


def test_info_level_logs_each_pass_and_the_result(caplog):
    with caplog.at_level(logging.INFO, "bigglm"):
        model = fit_counts()
    *pass_messages, result_message = caplog.messages
    assert len(pass_messages) == model.passes
    assert pass_messages[0].startswith("Finished profile in")
    assert result_message.startswith(f"Fitted 'y ~ x' to 200 rows in {model.passes} passes")


def test_debug_level_logs_each_iteration(caplog):
    with caplog.at_level(logging.DEBUG, "bigglm"):
        model = fit_counts()
    iterations = [message for message in caplog.messages if "with 2 coefficients" in message]
    assert len(iterations) >= len(model.history) > 0


def test_nothing_is_logged_by_default(caplog):
    fit_counts()
    assert not caplog.records
    assert not logging.getLogger("bigglm").handlers
