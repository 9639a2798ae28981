# A KServe runtime for the image of deploy/Dockerfile. An InferenceService chooses it with `runtime: unflow`.
# Its priority is above that of KServe's own runtimes for TensorFlow, but counts only with autoSelect: true.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: unflow
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: tensorflow, version: "1", autoSelect: false, priority: 3}
    - {name: tensorflow, version: "2", autoSelect: false, priority: 3}
  protocolVersions: [v1, v2, grpc-v1, grpc-v2]
  containers:
    - name: kserve-container
      image: unflow:latest
      imagePullPolicy: IfNotPresent
      command: [unflow, serve]
      # KServe fills in the service's name, and appends the service's own arguments.
      args: [/mnt/models, "--name={{.Name}}", --http-port=8080, --grpc-port=9000, --timeout=60]
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
