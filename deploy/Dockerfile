# From the repository's root: docker build -f deploy/Dockerfile -t unflow .
FROM python:3.12-slim

# With EXTRAS="[scipy,cloud]", base paths may be s3://, gs:// or oss://.
ARG EXTRAS="[scipy]"
COPY pyproject.toml README.md LICENSE /build/
COPY src /build/src
RUN pip install --no-cache-dir "/build${EXTRAS}" && rm -r /build && mkdir /models
COPY deploy/entrypoint.sh /usr/local/bin/entrypoint.sh

ENV MODEL_NAME=model MODEL_BASE_PATH=/models UNFLOW_HOST=0.0.0.0 NUMBA_CACHE_DIR=/tmp/numba
USER 65532:65532
EXPOSE 8500 8501
ENTRYPOINT ["/usr/local/bin/entrypoint.sh"]
