"""From a model specification to a result: passes, objectives, starting values and refits."""
