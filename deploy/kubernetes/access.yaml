# Whoever can reach a Dask scheduler or worker can run code on it, with the workers' credentials.
# This policy admits only the cluster's pods and the nightly job.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bigglm
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: bigglm
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              dask.org/cluster-name: bigglm
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: bigglm-nightly
