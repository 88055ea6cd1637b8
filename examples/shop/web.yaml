apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: shop
  labels:
    app: web
spec:
  nodeName: node-1
  serviceAccountName: web
  containers:
    - name: web
      image: unused # The sandbox starts no containers.
