# From the repository's root: docker build -f deploy/Dockerfile -t unflow .
FROM python:3.12-slim

# With EXTRAS="[scipy,cloud]", base paths may be s3://, gs:// or oss://.
ARG EXTRAS="[scipy]"
COPY pyproject.toml README.md LICENSE /build/
COPY src /build/src
RUN pip install --no-cache-dir "/build${EXTRAS}" && rm -r /build && mkdir /models

# Any user can read these kernels, on a read-only root and on another processor than the build's.
ENV UNFLOW_KERNELS=/opt/unflow/kernels
RUN unflow precompile "$UNFLOW_KERNELS"

COPY deploy/tensorflow_model_server deploy/tf_serving_entrypoint.sh /usr/bin/
RUN chmod 755 /usr/bin/tensorflow_model_server /usr/bin/tf_serving_entrypoint.sh

# The host :: is every address of IPv4 and IPv6. Only an x86 processor without AVX2 writes to Numba's cache.
ENV MODEL_NAME=model MODEL_BASE_PATH=/models UNFLOW_HOST=:: NUMBA_CACHE_DIR=/tmp/numba
# SageMaker needs USER_ID=0.
ARG USER_ID=65532
USER $USER_ID:$USER_ID
EXPOSE 8500 8501
ENTRYPOINT ["/usr/bin/tf_serving_entrypoint.sh"]
