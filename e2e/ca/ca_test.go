//go:build e2e

package ca

import (
	"context"
	"crypto/x509"
	"log/slog"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
	"github.com/ambientd/ambientd/internal/control"
	"github.com/ambientd/ambientd/internal/control/ca"
	"github.com/ambientd/ambientd/internal/control/ca/kubeca"
	"github.com/ambientd/ambientd/internal/mesh/pki"
	"github.com/ambientd/ambientd/internal/proxy/controlconn"
	"github.com/ambientd/ambientd/internal/testkit/certificates"
	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/setup"
)

func TestCA(t *testing.T) {
	b := newBed(t)
	t.Run("tokens are reviewed", func(t *testing.T) { tokensAreReviewed(b.on(t)) })
	t.Run("replicas share a root and rotate it", func(t *testing.T) { replicasShareARoot(b.on(t)) })
	t.Run("a deleted root is restored, and not replaced", func(t *testing.T) { deletedRootIsNotReplaced(b.on(t)) })
	t.Run("an outside signer issues", func(t *testing.T) { outsideSignerIssues(b.on(t)) })
}

func tokensAreReviewed(b *bed) {
	_, conn := b.replica(control.Options{})
	good := b.proxy(conn, b.proxyToken("istio-ca"))
	good.hold(webID)
	good.refused(dbID, "no pod of that account is on node n1")
	b.proxy(conn, b.proxyToken("another")).refused(webID, "audience")
	b.proxy(conn, "not-a-token").refused(webID, "the API server refused it")

	app := expect.Must(b.PodToken(b.t.Context(), b.pod("shop", "db", "n1"), "istio-ca"))
	b.proxy(conn, app).refused(webID, "trusted-node-accounts")

	gone := b.pod(system, "ztunnel", "n1")
	token := expect.Must(b.PodToken(b.t.Context(), gone, "istio-ca"))
	b.must(b.Client.CoreV1().Pods(system).Delete(b.t.Context(), gone.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}))
	expect.Eventually(b.t, "the API server to notice", func() bool {
		_, err := kubeca.TokenReviewer{Cluster: b.client(), Audiences: []string{"istio-ca"}}.Verify(b.t.Context(), token)
		return err != nil
	})
	b.proxy(conn, token).refused(webID, "the API server refused it")
}

func replicasShareARoot(b *bed) {
	first, firstConn := b.replica(control.Options{Name: "first"})
	second, secondConn := b.replica(control.Options{Name: "second"})
	if firstConn.RootCA != secondConn.RootCA {
		b.t.Fatal("the replicas have different roots")
	}
	one, two := b.proxy(firstConn, b.proxyToken("istio-ca")), b.proxy(secondConn, b.proxyToken("istio-ca"))
	old := one.hold(webID)
	two.hold(webID)
	expect.Eventually(b.t, "both streams", func() bool { return len(first.XDS().Proxies())+len(second.XDS().Proxies()) == 2 })

	ctx, cancel := context.WithTimeout(b.t.Context(), 4*time.Minute)
	defer cancel()
	store := kubeca.Store{Cluster: b.client(), Namespace: system, Secret: kubeca.SelfMadeSecret}
	b.must((&ca.Rotation{Store: store, Progress: func(ca.Step, []string) {}}).Run(ctx))
	_, err := two.VerifyClient(two.Lookup(webID), []*x509.Certificate{one.Lookup(webID).TLS.Leaf})
	b.must(err)
	_, err = two.VerifyClient(two.Lookup(webID), []*x509.Certificate{old.TLS.Leaf})
	expect.Error(b.t, err, "unknown authority")
	expect.Eventually(b.t, "the reports to go", func() bool { return len(expect.Must(store.Reports(ctx))) == 0 })
}

func deletedRootIsNotReplaced(b *bed) {
	secrets, ctx := b.Client.CoreV1().Secrets(system), b.t.Context()
	b.t.Run("with a replica running", func(t *testing.T) {
		b := b.on(t)
		_, conn := b.replica(control.Options{})
		expect.Must(b.Client.CoreV1().ConfigMaps(system).Create(ctx, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: kubeca.RootsConfigMap}, Data: map[string]string{ca.RootsFile: conn.RootCA},
		}, metav1.CreateOptions{}))
		b.must(secrets.Delete(ctx, kubeca.SelfMadeSecret, metav1.DeleteOptions{}))
		if _, fresh := b.replica(control.Options{}); fresh.RootCA != conn.RootCA {
			t.Error("a fresh leader has another root")
		}
	})

	b.must(secrets.Delete(ctx, kubeca.SelfMadeSecret, metav1.DeleteOptions{}))
	log := expect.Must(os.Create(filepath.Join(b.t.TempDir(), "log")))
	defer log.Close()
	port, _ := b.newPort(control.Options{Log: slog.New(slog.NewTextHandler(log, nil))})
	stop := setup.Start(b.t, port.Lead)
	defer stop()
	exists := func() bool {
		_, err := secrets.Get(ctx, kubeca.SelfMadeSecret, metav1.GetOptions{})
		return err == nil
	}
	expect.Eventually(b.t, "a refusal", func() bool { return strings.Contains(string(expect.Must(os.ReadFile(log.Name()))), "would split") })
	if exists() {
		b.t.Error("a root was made although the mesh trusts another")
	}
	b.must(b.Client.CoreV1().ConfigMaps(system).Delete(ctx, kubeca.RootsConfigMap, metav1.DeleteOptions{}))
	expect.Eventually(b.t, "a fresh start", exists)
}

const signerName = "example.com/mesh"

// runSigner is the user's approver and signer. It issues for five minutes, whatever is asked.
func runSigner(b *bed, issuer *certificates.Cert, verdict *atomic.Value) {
	requests, bundle := b.Client.CertificatesV1().CertificateSigningRequests(), expect.Must(ca.ParseBundle(issuer.Files()))
	setup.Start(b.t, func(ctx context.Context) error {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			list, err := requests.List(ctx, metav1.ListOptions{})
			if err != nil {
				continue
			}
			// A write that fails is tried again in the next round.
			for _, r := range list.Items {
				decide := func(kind certificatesv1.RequestConditionType) {
					r.Status.Conditions = append(r.Status.Conditions, certificatesv1.CertificateSigningRequestCondition{Type: kind, Status: corev1.ConditionTrue, Reason: "Tested"})
				}
				switch v, conditions := verdict.Load(), len(r.Status.Conditions); {
				case conditions == 0 && v == "deny":
					decide(certificatesv1.CertificateDenied)
					_, _ = requests.UpdateApproval(ctx, r.Name, &r, metav1.UpdateOptions{})
				case conditions == 0 && (v == "approve" || v == "fail" || v == "approve only"):
					decide(certificatesv1.CertificateApproved)
					_, _ = requests.UpdateApproval(ctx, r.Name, &r, metav1.UpdateOptions{})
				case conditions == 1 && v == "fail":
					decide(certificatesv1.CertificateFailed)
					_, _ = requests.UpdateStatus(ctx, &r, metav1.UpdateOptions{})
				case conditions == 1 && (v == "approve" || v == "sign only") && r.Status.Certificate == nil:
					csr := expect.Must(ca.ParseCSR(r.Spec.Request))
					chain := expect.Must(bundle.Sign(ca.Request{CSR: csr, URIs: csr.URIs, DNSNames: csr.DNSNames, TTL: 5 * time.Minute}))
					r.Status.Certificate = pki.EncodeCertificates(chain...)
					_, _ = requests.UpdateStatus(ctx, &r, metav1.UpdateOptions{})
				}
			}
		}
		return nil
	})
}

func outsideSignerIssues(b *bed) {
	issuer := certificates.NewRoot("corporate").Intermediate("mesh")
	var verdict atomic.Value
	verdict.Store("sign only")
	runSigner(b, issuer, &verdict)

	roots := filepath.Join(setup.WriteFiles(b.t, b.t.TempDir(), issuer.Files()), ca.RootsFile)
	_, conn := b.replica(control.Options{SignerName: signerName, SignerRoots: roots, SignerApprove: true})
	cert := b.proxy(conn, b.proxyToken("istio-ca")).hold(webID)
	if len(cert.TLS.Certificate) != 2 || time.Until(cert.TLS.Leaf.NotAfter) > 5*time.Minute {
		b.t.Errorf("got %d certificates, valid until %v", len(cert.TLS.Certificate), cert.TLS.Leaf.NotAfter)
	}

	uris := []*url.URL{expect.Must(url.Parse(webID))}
	for _, c := range []struct {
		verdict, want string
		timeout       time.Duration
		dnsNames      []string
	}{
		{verdict: "approve"},
		{verdict: "approve", want: "must name exactly", dnsNames: []string{"istiod.istio-system.svc"}},
		{verdict: "deny", want: "denied: Tested"},
		{verdict: "fail", want: "the signer failed: Tested"},
		{verdict: "nothing", want: "deadline exceeded", timeout: 2 * time.Second},
		{verdict: "approve only", want: "deadline exceeded", timeout: 2 * time.Second},
	} {
		verdict.Store(c.verdict)
		_, csr, _ := pki.NewRequest(&x509.CertificateRequest{URIs: uris, DNSNames: c.dnsNames})
		signer := kubeca.Signer{Cluster: b.client(), Name: signerName, Timeout: c.timeout, Log: slog.Default()}
		_, err := signer.Sign(b.t.Context(), ca.Request{CSR: expect.Must(ca.ParseCSR(csr)), URIs: uris, TTL: time.Minute})
		expect.Error(b.t, err, c.want)
	}
	expect.Eventually(b.t, "every request to be deleted", func() bool {
		return len(expect.Must(b.Client.CertificatesV1().CertificateSigningRequests().List(b.t.Context(), metav1.ListOptions{})).Items) == 0
	})
}

func TestIstiodServesOurClientsAndSharesItsRoot(t *testing.T) {
	program := lab.Peer(t, "ISTIOD_BIN")
	b := newBed(t)
	istiod, err := b.StartIstiod(t.Context(), program)
	b.must(err)
	t.Cleanup(istiod.Stop)
	conn := controlconn.Options{Address: b.forward(lab.IstiodTLS), AltHostname: "istiod.istio-system.svc", RootCA: string(istiod.RootPEM), ClusterID: "Kubernetes"}
	theirs := b.proxy(conn, b.proxyToken("istio-ca"))
	theirs.hold(webID)
	theirs.refused(dbID, "Unauthenticated")
	expect.Eventually(t, "the pods over xDS", func() bool {
		select {
		case <-theirs.xds.Ready():
			return theirs.mesh.Snapshot().WorkloadAt("", netip.MustParseAddr("10.0.0.2")) != nil
		default:
			return false
		}
	})

	_, conn = b.replica(control.Options{})
	ours := b.proxy(conn, b.proxyToken("istio-ca")).hold(webID)
	_, err = theirs.VerifyClient(theirs.Lookup(webID), []*x509.Certificate{ours.TLS.Leaf})
	b.must(err)
}
