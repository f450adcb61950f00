image:
  # Required. Build it from deploy/Containerfile.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# `audit` injects, refuses and kills nothing. `enforce` holds new containers to their limits.
# A node with the label memwarden.io/mode has that mode instead.
mode: audit
# Enforced even on a node that audits.
enforcedNamespaces: []
# Shown, and never limited.
exemptNamespaces: []
# Give an enforced container memwarden's preload in place of HAMi's library.
replaceHami: false
# Write refusals and kills as Events on the pod. This is the chart's only use of the API.
kubernetesEvents: true
# Keep a limited pod from starting while the monitor is away. Needs NRI's default validator in the
# runtime (containerd 2.2, CRI-O 1.34) and the MutatingAdmissionPolicy API.
failClosed: false
# auto, driver, lsm, fmod-ret, trace or poll.
gate: auto
# Run `memwarden uninstall` on each node in place of the monitor. Do this before `helm uninstall`.
uninstall: false

driver:
  # Empty: NVIDIA's container toolkit gives the monitor the driver, and the pod is not privileged.
  # A folder such as /run/nvidia/driver: the monitor waits for a driver there, and is privileged.
  root: ""
# Names NVIDIA's runtime where that is not the default one.
runtimeClassName: ""

host:
  nriSocket: /var/run/nri/nri.sock
  # Holds the preload and the events. It must not be mounted noexec.
  stateFolder: /var/lib/memwarden

metrics:
  port: 9747
  # Also export HAMi's memory metrics, under their present names and under their old ones.
  hami: false
  hamiLegacy: false

# These two need the Prometheus Operator. Its selectors usually want a label such as `release`.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
rules:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"

nodeSelector:
  kubernetes.io/arch: amd64
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 50m
    memory: 128Mi
