# One endpoint for each gateway node, for Prometheus to discover.
apiVersion: v1
kind: Service
metadata:
  name: ikeep-metrics
  labels:
    app: ikeep-standby
spec:
  clusterIP: None
  selector:
    app: ikeep-standby
  ports:
    - name: metrics
      port: 9876
