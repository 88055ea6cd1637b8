// Package caapi holds the messages of the certificate service.
package caapi

//go:generate protoc -I ../../.. --go_out=../../.. --go_opt=paths=source_relative --go-grpc_out=../../.. --go-grpc_opt=paths=source_relative internal/mesh/caapi/ca.proto

// ImpersonatedIdentity is the metadata key under which a node proxy names the pod identity that it asks for.
const ImpersonatedIdentity = "ImpersonatedIdentity"
