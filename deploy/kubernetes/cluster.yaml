# Needs the Dask Kubernetes operator, and the secret bigglm-s3. See docs/how-to/deployment.md.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: bigglm
spec:
  scheduler:
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: bigglm
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: scheduler
          image: bigglm:local
          command: [dask, scheduler]
          args: [--host, 0.0.0.0, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
          readinessProbe:
            tcpSocket: { port: tcp-comm }
          resources:
            requests: { cpu: 500m, memory: 2Gi }
            limits: { cpu: "1", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: bigglm:local
          # The operator sets both variables.
          command: [dask, worker, $(DASK_SCHEDULER_ADDRESS), --name, $(DASK_WORKER_NAME)]
          args: [--nthreads, "4", --memory-limit, 7GiB, --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          envFrom:
            - secretRef: { name: bigglm-s3 }
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        # Rows that exceed the memory budget are spilled here.
        - { name: tmp, emptyDir: { sizeLimit: 50Gi } }
