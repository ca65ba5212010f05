{{- if not .Values.tokens.secret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (printf "%s-tokens" (include "tailgauge.name" .))).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tailgauge.metadata" (list . "tokens") | nindent 2 }}
data:
  {{- range list "ingest" "read" "admin" "cookie" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
