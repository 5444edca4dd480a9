# One image for the driver, the scheduler and the workers, so that their versions agree.
# The Python version is the one in .python-version. Build from the repository root:
#   docker build -f cluster-configs/Dockerfile -t registry.example.org/kmeans-dask:latest .
FROM python:3.14-slim

COPY pyproject.toml README.md /src/
COPY kmeans_dask /src/kmeans_dask
RUN pip install --no-cache-dir "/src[s3,tls,kubernetes,dashboard]" && rm -r /src

RUN useradd --create-home --uid 1000 dask
USER 1000
WORKDIR /home/dask
ENV NUMBA_CACHE_DIR=/home/dask/.cache/numba

# Finds its scheduler through DASK_SCHEDULER_ADDRESS.
CMD ["dask", "worker"]
