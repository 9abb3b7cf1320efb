# One image with ftcoord, ftworker and ftctl, for GPUs and CPUs alike. From the repository's root:
#
#   docker build --file cluster_configs/Dockerfile --tag ftcluster:0.1.0 .

FROM python:3.11-bookworm AS build
WORKDIR /source
COPY . .
# The compiler comes from PyPI, and so do torch's CUDA libraries. A host supplies only the driver.
RUN make build/nvcc/nvidia/cu13/bin/nvcc
RUN CUDACXX="$PWD/build/nvcc/nvidia/cu13/bin/nvcc" pip wheel --no-deps --wheel-dir /dist . \
    && cp constraints.txt /dist

FROM python:3.11-slim-bookworm
RUN --mount=from=build,source=/dist,target=/dist \
    pip install --no-cache-dir --constraint /dist/constraints.txt /dist/*.whl
RUN useradd --uid 10001 --create-home ftcluster && install --directory --owner ftcluster /cache
USER 10001
# Both the Hugging Face cache and ftcluster's own go here.
ENV XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000 8001 8100 8101
CMD ["ftworker"]
