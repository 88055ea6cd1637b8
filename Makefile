GO ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
LDFLAGS := -s -w -X github.com/ambientd/ambientd/internal/version.stamped=$(VERSION)
TESTFLAGS ?=

export CGO_ENABLED := 0

# The race detector needs a C compiler. Without one the tests still run.
RACE := $(if $(shell command -v $(shell $(GO) env CC)),1,0)

.PHONY: build
build:
	$(GO) build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

.PHONY: test
test:
	CGO_ENABLED=$(RACE) $(GO) test $(if $(filter 1,$(RACE)),-race) -timeout 20m $(TESTFLAGS) ./...

.PHONY: lint
lint:
	$(GO) vet -tags e2e ./...
	golangci-lint run

# Needs protoc and protoc-gen-go. The output is committed.
.PHONY: generate generate-xds
generate: generate-xds
generate-xds:
	protoc --go_out=. --go_opt=paths=source_relative internal/xds/workload/*.proto internal/xds/security/*.proto
