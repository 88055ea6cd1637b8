apiVersion: v1
kind: Pod
metadata:
  name: db
  namespace: shop
  labels:
    app: db
spec:
  nodeName: node-2
  serviceAccountName: db
  containers:
    - name: db
      image: unused # The sandbox starts no containers.
---
apiVersion: v1
kind: Service
metadata:
  name: db
  namespace: shop
spec:
  # A headless Service needs no kube-proxy, so it works outside the mesh too.
  clusterIP: None
  selector:
    app: db
  ports:
    - name: http
      port: 8080
