version: "2"

run:
  tests: true
  build-tags: [e2e, h2spec]
  timeout: 15m

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - intrange
    - misspell
    - nolintlint
    - unconvert
    - usestdlibvars
  settings:
    # The import rules of docs/architecture.md.
    depguard:
      rules:
        sys:
          files: ["**/internal/sys/**", "!$test"]
          list-mode: lax
          allow: [github.com/ambientd/ambientd/internal/sys/]
          deny: &product
            - { pkg: github.com/ambientd/ambientd/, desc: "sys, datapath, mesh and netns import only themselves and sys" }
        datapath:
          files: ["**/internal/datapath/**", "!$test"]
          list-mode: lax
          allow: [github.com/ambientd/ambientd/internal/sys/, github.com/ambientd/ambientd/internal/datapath/]
          deny: *product
        mesh:
          files: ["**/internal/mesh/**", "!$test"]
          list-mode: lax
          allow: [github.com/ambientd/ambientd/internal/sys/, github.com/ambientd/ambientd/internal/mesh]
          deny: *product
        netns:
          files: ["${base-path}/netns/**", "!$test"]
          list-mode: lax
          allow: [github.com/ambientd/ambientd/internal/sys/, github.com/ambientd/ambientd/netns]
          deny: *product
        proxy:
          files: ["**/internal/proxy/**", "**/cmd/ambient-proxy/**", "!$test"]
          deny:
            - { pkg: github.com/ambientd/ambientd/internal/kube, desc: the proxy never talks to Kubernetes }
            - { pkg: k8s.io/, desc: the proxy never talks to Kubernetes }
            - { pkg: github.com/ambientd/ambientd/internal/control, desc: the proxy shares only mesh with control }
            - { pkg: github.com/ambientd/ambientd/ambient, desc: the proxy shares only ztunnelapi and netns with the agent }
        control:
          files: ["**/internal/control/**", "!$test"]
          deny:
            - { pkg: github.com/ambientd/ambientd/internal/proxy, desc: control shares only mesh with the proxy }
        ctl:
          files: ["!**/internal/ctl/**", "!${base-path}/cmd/**", "!$test"]
          deny:
            - { pkg: github.com/ambientd/ambientd/internal/ctl, desc: only cmd imports ctl }
        testkit:
          files: ["!**/internal/testkit/**", "!${base-path}/e2e/**", "!${base-path}/bench/**", "!$test"]
          deny:
            - { pkg: github.com/ambientd/ambientd/internal/testkit, desc: no product code imports testkit }
        istio:
          deny:
            - { pkg: istio.io/istio, desc: ambientd shares only wire formats with Istio }
    nolintlint:
      require-explanation: true
      require-specific: true
    errcheck:
      exclude-functions:
        - golang.org/x/sys/unix.Close
  exclusions:
    generated: lax
    presets: [std-error-handling]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/ambientd/ambientd]
