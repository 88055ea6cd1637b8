GO ?= go
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
LDFLAGS := -s -w -X github.com/ambientd/ambientd/internal/sys/version.stamped=$(VERSION)
# gRPC's tracing links html/template, which stops the linker from dropping any
# unused method. Without it the programs are a quarter smaller, in memory too.
TAGS := grpcnotrace
BUILD = $(GO) build -tags $(TAGS) -ldflags '$(LDFLAGS)'
IMAGE_PROGRAMS := ./cmd/ambientd ./cmd/ambient-proxy ./cmd/ambient-cni
TESTFLAGS ?=

export CGO_ENABLED := 0

# The race detector needs a C compiler. Without one the tests still run.
RACE := $(if $(shell command -v $(shell $(GO) env CC)),1,0)

.PHONY: build
build:
	$(BUILD) -o bin/ ./cmd/...

# "go test ./..." also compiles packages without tests, and so all of Helm under -race.
TESTED = $(shell $(GO) list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' ./...)

.PHONY: test
test:
	CGO_ENABLED=$(RACE) $(GO) test $(if $(filter 1,$(RACE)),-race) -timeout 20m $(TESTFLAGS) $(TESTED)

.PHONY: lint
lint:
	$(GO) vet -tags e2e ./...
	golangci-lint run

# Needs protoc and protoc-gen-go. The output is committed.
.PHONY: generate generate-xds
generate: generate-xds
generate-xds:
	protoc --go_out=. --go_opt=paths=source_relative internal/mesh/xds/workload/*.proto internal/mesh/xds/security/*.proto

DIST ?= dist
IMAGE ?= localhost/ambientd:dev
ARCHES ?= $(shell $(GO) env GOHOSTARCH) $(filter-out $(shell $(GO) env GOHOSTARCH),amd64 arm64)

.PHONY: image
image:
	for arch in $(ARCHES); do \
		GOOS=linux GOARCH=$$arch $(BUILD) -o $(DIST)/$$arch/ $(IMAGE_PROGRAMS) || exit; \
	done
	$(GO) run ./tools/image/mkimage -name $(IMAGE) -version $(VERSION) -o $(DIST)/ambientd.tar $(addprefix $(DIST)/,$(ARCHES))

.PHONY: e2e
e2e: build
	e2e/run $(TESTFLAGS)

.PHONY: conformance
conformance: build
	e2e/run conformance $(CONFORMANCEFLAGS)

# Needs Debian, with qemu-system-x86, busybox-static, cpio and kmod.
.PHONY: kernels
kernels: build
	e2e/kernels $(KERNELS)

.PHONY: generate-crds
generate: generate-crds
generate-crds:
	$(GO) test ./charts -run TestDefinitions -update

# tools/demo stands in for ambientctl, which takes far longer to compile.
.PHONY: demo
demo:
	$(BUILD) -o bin/demo/ $(IMAGE_PROGRAMS) ./tools/demo
	@bin/demo/demo

.PHONY: bench
bench: build
	$(GO) run ./bench $(BENCHFLAGS)

.PHONY: generate-ca
generate: generate-ca
generate-ca:
	$(GO) generate ./internal/mesh/caapi

SOAKTIME ?= 30m
SEED ?= 1

.PHONY: soak
soak:
	$(GO) test ./e2e/sandbox/soak -v -count=1 -timeout 0 -soak.duration=$(SOAKTIME) -soak.seed=$(SEED)

# Go fuzzes one target at a time. FUZZTIME is for each of them.
FUZZTIME ?= 30s

.PHONY: fuzz
fuzz:
	grep -r --exclude-dir=.cache --include='*_test.go' -oE '^func Fuzz\w*' . | sed -E 's|/[^/]*:func | |' | while read -r dir target; do \
		$(GO) test $$dir -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) || exit; \
	done

# Needs h2spec on PATH.
.PHONY: h2spec
h2spec:
	$(GO) test -tags h2spec ./hbone -v -count=1 -run H2spec

.PHONY: generate-demo
generate-demo: build
	{ echo '$$ make demo'; bin/ambientctl demo; } | awk -f docs/terminal.awk > docs/demo.svg

PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

# Needs helm. The sandbox runs only on Linux, so other systems get only ambientctl.
.PHONY: dist
dist: IMAGE = localhost/ambientd:$(VERSION)
dist: image
	rm -rf $(DIST)/release $(DIST)/stage
	mkdir -p $(DIST)/release
	for platform in $(PLATFORMS); do \
		os=$${platform%/*} arch=$${platform#*/}; name=ambientd-$(VERSION)-$$os-$$arch; \
		programs=./cmd/ambientctl; [ $$os != linux ] || programs=./cmd/...; \
		GOOS=$$os GOARCH=$$arch $(GO) build -tags $(TAGS) -o $(DIST)/stage/$$name/ \
			-ldflags '$(LDFLAGS) -X github.com/ambientd/ambientd/internal/sys/version.imageTag=$(VERSION)' $$programs && \
		cp LICENSE $(DIST)/stage/$$name/ && tar -C $(DIST)/stage -czf $(DIST)/release/$$name.tar.gz $$name || exit; \
	done
	cp $(DIST)/ambientd.tar $(DIST)/release/ambientd-$(VERSION)-image.tar
	helm package charts/ambientd -d $(DIST)/release --app-version $(VERSION) \
		--version $(if $(filter v%,$(VERSION)),$(VERSION:v%=%),0.0.0-g$(VERSION))
	cd $(DIST)/release && $(if $(shell command -v sha256sum),sha256sum,shasum -a 256) ambientd-* > SHA256SUMS

.PHONY: generate-reference
generate: generate-reference
generate-reference:
	$(GO) test ./e2e/sandbox -run TestReference -update-reference

.PHONY: generate-charts
generate-charts:
	cp $(addprefix bench/out/,$(notdir $(wildcard docs/charts/*.svg))) docs/charts/
