// Package suite links Kubernetes' network tests into one test binary. It is a
// module of its own, so that nothing else depends on k8s.io/kubernetes.
//
// Some of the cases dial the internet. Run it only through `make conformance`.
package suite

import (
	"flag"
	"os"
	"testing"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"k8s.io/kubernetes/test/e2e/framework"
	"k8s.io/kubernetes/test/e2e/framework/config"

	_ "k8s.io/kubernetes/test/e2e/common/network"
	_ "k8s.io/kubernetes/test/e2e/network"
	_ "k8s.io/kubernetes/test/e2e/network/netpol"
)

func TestMain(m *testing.M) {
	config.CopyFlags(config.Flags, flag.CommandLine)
	framework.RegisterCommonFlags(flag.CommandLine)
	framework.RegisterClusterFlags(flag.CommandLine)
	flag.Parse()
	framework.AfterReadingAllFlags(&framework.TestContext)
	// Kubernetes' own suite finds this out in a set-up step that is not linked here.
	framework.TestContext.IPFamily = "ipv4"
	os.Exit(m.Run())
}

func TestNetwork(t *testing.T) {
	suite, reporter := framework.CreateGinkgoConfig()
	if len(suite.FocusStrings) == 0 {
		t.Skip("no -ginkgo.focus names a case, and some cases dial the internet")
	}
	gomega.RegisterFailHandler(framework.Fail)
	// With no description, a focus is matched against the name of the spec alone.
	ginkgo.RunSpecs(t, "", suite, reporter)
}
