"""Apply a fitted model to rows: predictions, intervals, residuals and evaluation."""
