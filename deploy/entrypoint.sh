#!/bin/sh
# As in TensorFlow Serving's image: the container's arguments come last, so they win.
exec unflow tf-serving --port=8500 --rest_api_port=8501 \
    --model_name="$MODEL_NAME" --model_base_path="$MODEL_BASE_PATH/$MODEL_NAME" "$@"
