# Needs the image of deploy/Dockerfile, a volume claim `models` that holds ranker/1, ranker/2..., and:
#   kubectl create secret generic unflow --from-literal=token="$(openssl rand -hex 24)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: unflow
spec:
  replicas: 2
  selector:
    matchLabels: {app: unflow}
  template:
    metadata:
      labels: {app: unflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before SIGTERM, and then --drain-timeout.
      terminationGracePeriodSeconds: 45
      containers:
        - name: unflow
          image: unflow:latest
          imagePullPolicy: IfNotPresent
          args: ["--workers=2"]
          env:
            - {name: MODEL_NAME, value: ranker}
            - name: UNFLOW_TOKEN
              valueFrom:
                secretKeyRef: {name: unflow, key: token}
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          # The ports open when the model is loaded, which may take ten minutes here.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Lets the Service stop sending requests first.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: unflow
spec:
  selector: {app: unflow}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: http, port: 8501, targetPort: http}
