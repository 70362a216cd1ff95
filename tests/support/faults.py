"""Helpers that inject a fault at a chosen stage of a fit."""

from synthetic import FORMULA

import bigglm

LAST_FILE_NAME = "part-007.parquet"


class ProgressTrigger:
    """A progress hook that runs `action` once, when `done` tasks of `stage` have finished."""

    def __init__(self, stage, action, done=0):
        self.stage, self.action, self.done, self.has_fired = stage, action, done, False

    def __call__(self, stage, done, total):
        if not self.has_fired and stage == self.stage and self.done <= done < total:
            self.has_fired = True
            self.action()


def fit_with_hook(data, hook=None, client=False, **control):
    control = bigglm.Control(progress=hook or False, **control)
    model = bigglm.fit(FORMULA, data, family="poisson", client=client, control=control)
    assert hook is None or hook.has_fired, "the fault was never injected"
    return model
