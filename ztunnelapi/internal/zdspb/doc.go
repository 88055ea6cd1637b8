// Package zdspb holds the generated messages of ZDS.
package zdspb

//go:generate protoc -I ../../.. --go_out=../../.. --go_opt=paths=source_relative ztunnelapi/internal/zdspb/zds.proto
