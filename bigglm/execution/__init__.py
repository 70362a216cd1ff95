"""Run reductions over a dataset on threads or a Dask cluster, with a fixed merge order."""
