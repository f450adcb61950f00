apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "memwarden.metadata" (list $ "" dict) | nindent 2 }}
data:
  {{- range $mode := list "audit" "enforce" }}
  {{- with $.Values }}
  {{ $mode }}.toml: |
    version = 1
    mode = {{ toJson $mode }}
    gate = {{ toJson .gate }}
    listen = ":{{ int .metrics.port }}"
    events_dir = {{ print .host.stateFolder "/events" | toJson }}
    {{- with .driver.root }}
    driver_root = {{ toJson . }}
    {{- end }}

    [containers]
    nri_socket = {{ toJson .host.nriSocket }}
    library_folder = {{ print .host.stateFolder "/lib" | toJson }}
    enforced_namespaces = {{ .enforcedNamespaces | default list | toJson }}
    exempt_namespaces = {{ .exemptNamespaces | default list | toJson }}
    replace_hami = {{ .replaceHami }}
    kubernetes_events = {{ .kubernetesEvents }}

    [metrics]
    hami = {{ .metrics.hami }}
    hami_legacy = {{ .metrics.hamiLegacy }}
  {{- end }}
  {{- end }}
