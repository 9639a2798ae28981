"""What the server records about requests, beside its metrics. A request only ever adds an item to a queue.

observer         passes each finished request to the next two
tracing          makes OpenTelemetry spans, for the `collector` that the environment names
access_log       writes a line of JSON for each request
exchanges        the record of one request, which those are made from
prediction_log   samples requests with their responses, for a model's `logging_config`
log_files        the private files of that log, and their limit
spool            a bounded queue, and the thread that empties it
"""
