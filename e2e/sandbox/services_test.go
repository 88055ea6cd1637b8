package sandbox_test

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ambientd/ambientd/e2e/sandbox/harness"
	"github.com/ambientd/ambientd/internal/sandbox"
	"github.com/ambientd/ambientd/internal/testkit/expect"
)

const strictShop = "---\napiVersion: security.istio.io/v1\nkind: PeerAuthentication\nmetadata: {namespace: shop, name: strict}\nspec: {mtls: {mode: STRICT}}\n"

// sayName has pods answer each connection to a port with their name.
func sayName(m *harness.Mesh, port uint16, pods ...string) {
	for _, pod := range pods {
		m.Serve(pod, port, func(conn *net.TCPConn) { fmt.Fprint(conn, pod) })
	}
}

// answers returns what 30 connections get, each answer once.
func answers(t *testing.T, m *harness.Mesh, from, address string) string {
	seen := map[string]bool{}
	for range 30 {
		seen[call(t, harness.Socket{}.Dialer(m.Sandbox, from), address)] = true
	}
	return strings.Join(slices.Sorted(maps.Keys(seen)), ", ")
}

func awaitAnswers(t *testing.T, m *harness.Mesh, from, address, want string) {
	t.Helper()
	m.Eventually(from+" to "+address, func() error {
		if got := answers(t, m, from, address); got != want {
			return fmt.Errorf("got %q, want %q", got, want)
		}
		return nil
	})
}

func serviceWith(name, spec string) string {
	return fmt.Sprintf("---\napiVersion: v1\nkind: Service\nmetadata: {namespace: shop, name: %s}\nspec: {%s}\n", name, spec)
}

func TestAClientStaysWithItsEndpointUntilTheAffinityEnds(t *testing.T) {
	t.Parallel()
	const sticky = "selector: {app: db}, ports: [{port: 80}], sessionAffinity: ClientIP, "
	base := harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + serviceWith("long", sticky+"clusterIP: 10.96.0.1") +
		serviceWith("short", sticky+"clusterIP: 10.96.0.2, sessionAffinityConfig: {clientIP: {timeoutSeconds: 1}}")
	files, pods := map[string]string{}, []string{}
	for i := range 8 {
		pods = append(pods, fmt.Sprint("shop/db-", i))
		files[fmt.Sprint("db-", i, ".yaml")] = harness.Pod(pods[i], "node-2", "app=db")
	}
	m := harness.Up(t, harness.Options{Manifests: base, Files: files})
	sayName(m, 80, pods...)
	first := answers(t, m, "shop/web", "10.96.0.1:80")
	if !slices.Contains(pods, first) {
		t.Fatalf("the connections got %s", first)
	}
	for range 3 {
		m.Restart(sandbox.Proxy, sandbox.RestartOptions{Node: "node-1"})
		expect.Equal(t, "after an upgrade", answers(t, m, "shop/web", "10.96.0.1:80"), first)
	}
	m.Remove(strings.TrimPrefix(first, "shop/") + ".yaml")
	if next := answers(t, m, "shop/web", "10.96.0.1:80"); next == first || !slices.Contains(pods, next) {
		t.Errorf("once its endpoint had gone, the connections got %s", next)
	}

	dialer := harness.Socket{}.Dialer(m.Sandbox, "shop/web")
	first = call(t, dialer, "10.96.0.2:80")
	expect.Eventually(t, "another endpoint after the time-out", func() bool {
		time.Sleep(1100 * time.Millisecond)
		return call(t, dialer, "10.96.0.2:80") != first
	})
}

func TestTerminatingEndpointsServeOnlyWhileNoOtherIsReady(t *testing.T) {
	t.Parallel()
	pod := func(name, node string, terminating bool) string {
		text := harness.Pod(name, node, "app=db")
		if terminating {
			text = strings.Replace(text, "metadata: {", `metadata: {deletionTimestamp: "2099-01-01T00:00:00Z", `, 1)
		}
		return text
	}
	const spec = "selector: {app: db}, ports: [{port: 80}], "
	base := harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") +
		serviceWith("any", spec+"clusterIP: 10.96.0.1") + serviceWith("local", spec+"clusterIP: 10.96.0.2, internalTrafficPolicy: Local")
	m := harness.Up(t, harness.Options{Manifests: base + pod("shop/near", "node-1", false) + pod("shop/far", "node-2", false)})
	sayName(m, 80, "shop/near", "shop/far")
	m.Apply("mesh.yaml", base+pod("shop/near", "node-1", true)+pod("shop/far", "node-2", false))
	awaitAnswers(t, m, "shop/web", "10.96.0.1:80", "shop/far")
	awaitAnswers(t, m, "shop/web", "10.96.0.2:80", "shop/near")
	m.Apply("mesh.yaml", base+pod("shop/near", "node-1", true)+pod("shop/far", "node-2", true))
	awaitAnswers(t, m, "shop/web", "10.96.0.1:80", "shop/far, shop/near")
}

// Under STRICT, an answer shows that the connection had a tunnel.
func TestEveryWayToAnEnrolledPodIsATunnel(t *testing.T) {
	t.Parallel()
	const db = "10.244.2.50"
	slice := func(name, endpoint string) string {
		return serviceWith(name, "ports: [{name: tcp, port: 80, targetPort: 9}], clusterIP: 10.96.0."+name[len(name)-1:]) + fmt.Sprintf(`---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: shop, name: %s, labels: {kubernetes.io/service-name: %[1]s}}
addressType: IPv4
ports: [{name: tcp, port: 7000}]
endpoints: [{addresses: [%s], %s}]
`, name, db, endpoint)
	}
	m := harness.Up(t, harness.Options{Manifests: harness.Namespace("shop", true) + harness.Pod("shop/web", "node-1") + strictShop +
		strings.Replace(harness.Pod("shop/db", "node-2"), "image: none", "image: none, ports: [{containerPort: 7000, hostPort: 17000}]", 1) + "status: {podIP: " + db + "}\n" +
		slice("bare-1", "") + slice("named-2", "targetRef: {kind: Pod, name: db}") + slice("unready-3", "conditions: {ready: false}") +
		serviceWith("mirrored", "clusterIP: 10.96.0.4, ports: [{port: 80}]") +
		"---\napiVersion: v1\nkind: Endpoints\nmetadata: {namespace: shop, name: mirrored}\nsubsets: [{addresses: [{ip: " + db + "}], ports: [{port: 7000}]}]\n" +
		serviceWith("outer", "type: LoadBalancer, selector: {app: db}, externalIPs: [198.51.100.6], ports: [{port: 80, targetPort: 7000, nodePort: 30080}]") +
		"status: {loadBalancer: {ingress: [{ip: 198.51.100.5}, {ip: 198.51.100.7, ipMode: Proxy}]}}\n" +
		serviceWith("local", "type: NodePort, externalTrafficPolicy: Local, selector: {app: db}, ports: [{port: 80, targetPort: 7000, nodePort: 30081}]") +
		harness.Pod("shop/bystander", "node-3") +
		serviceWith("private", "type: LoadBalancer, selector: {app: db}, loadBalancerSourceRanges: [192.0.2.0/24], ports: [{port: 80, targetPort: 7000}]") +
		"status: {loadBalancer: {ingress: [{ip: 198.51.100.8}]}}\n" +
		serviceEntry("shop/static", "hosts: [static.test], addresses: [198.51.100.9], resolution: STATIC, endpoints: [{address: "+db+"}]", 7000),
	})
	sayName(m, echoPort, "shop/db")
	for _, address := range []string{
		"10.96.0.1:80", "10.96.0.2:80", "10.96.0.4:80", "198.51.100.5:80", "198.51.100.6:80", "198.51.100.9:7000",
		m.Addr("node/node-2", 17000), m.Addr("node/node-1", 30080), m.Addr("node/node-2", 30080),
		m.Addr("node/node-3", 30080), m.Addr("node/node-1", 30081), m.Addr("node/node-2", 30081),
	} {
		awaitAnswers(t, m, "shop/web", address, "shop/db")
	}
	// These are left to the network, which in the sandbox has no kube-proxy.
	for _, address := range []string{"10.96.0.3:80", "198.51.100.7:80", "198.51.100.8:80", "198.51.100.5:81", m.Addr("node/node-1", 17000), m.Addr("node/node-3", 30081)} {
		expect.Equal(t, address+" connects", connectWithin(t.Context(), m, time.Second, "shop/web", address) == harness.OK, false)
	}
}
