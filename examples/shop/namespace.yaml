apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels:
    team: shop
    # Uncomment the next line to put every pod of the namespace in the mesh.
    # istio.io/dataplane-mode: ambient
