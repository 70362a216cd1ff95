# Needs the secret bigglm-s3 and the config map bigglm-job. See docs/how-to/deployment.md.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: bigglm-nightly
spec:
  schedule: "30 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  failedJobsHistoryLimit: 7
  jobTemplate:
    spec:
      activeDeadlineSeconds: 21600
      backoffLimit: 4
      podFailurePolicy:
        rules:
          # Invalid job, invalid data, no convergence or a failed gate: a retry cannot succeed.
          - action: FailJob
            onExitCodes: { containerName: job, operator: In, values: [2, 3, 4, 5] }
          - action: Ignore
            onPodConditions:
              - { type: DisruptionTarget, status: "True" }
      template:
        metadata:
          labels:
            app.kubernetes.io/name: bigglm-nightly
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: job
              image: bigglm:local
              command: [bigglm, run, job.toml, --scheduler, "tcp://bigglm-scheduler:8786"]
              workingDir: /etc/bigglm
              envFrom:
                - secretRef: { name: bigglm-s3 }
              resources:
                requests: { cpu: "1", memory: 4Gi }
                limits: { cpu: "2", memory: 4Gi }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: job, mountPath: /etc/bigglm, readOnly: true }
                - { name: tmp, mountPath: /tmp }
          volumes:
            - { name: job, configMap: { name: bigglm-job } }
            - { name: tmp, emptyDir: { sizeLimit: 1Gi } }
