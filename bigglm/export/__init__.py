"""Export a fitted model as SQL or CSV."""
