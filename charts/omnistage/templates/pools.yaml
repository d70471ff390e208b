{{- range $name, $pool := .Values.pools }}
{{- if and (kindIs "map" $pool) (dig "enabled" true $pool) }}
---
apiVersion: omnistage.dev/v1alpha1
kind: AcceleratorPool
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "omnistage.labels" $ | nindent 4 }}
spec:
  {{- omit $pool "enabled" | toYaml | nindent 2 }}
{{- end }}
{{- end }}
