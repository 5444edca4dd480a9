"""Connection to, deployment of and task execution on Dask clusters."""
