#!/bin/sh
# The image's entry point.
if [ "${1-}" = serve ]; then # SageMaker starts a container with this argument.
    shift
    exec unflow serve --sagemaker "$@"
fi
# As in TensorFlow Serving's image, the container's arguments come last, so they win.
exec tensorflow_model_server --port=8500 --rest_api_port=8501 \
    --model_name="$MODEL_NAME" --model_base_path="$MODEL_BASE_PATH/$MODEL_NAME" "$@"
