//go:build e2e

package lab_test

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/ambientd/ambientd/e2e/lab"
)

func TestObjectsOutliveTheAPIServerButNotTheCluster(t *testing.T) {
	c, ctx := lab.New(t, lab.Options{APIOnly: true}), t.Context()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	get := func() error {
		_, err := c.Client.CoreV1().ServiceAccounts("shop").Get(ctx, "web", metav1.GetOptions{})
		return err
	}
	must(c.EnsureNamespace(ctx, "shop", "web"))
	must(c.StopDaemon(ctx, lab.Fabric, "kube-apiserver"))
	if get() == nil {
		t.Fatal("the stopped API server answered")
	}
	must(c.StartDaemon(ctx, lab.Fabric, "kube-apiserver"))
	must(c.AwaitAPIServer(ctx))
	must(get())

	must(c.Close())
	for _, path := range []string{c.Dir, c.NetNS()} {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s is left after Close: %v", path, err)
		}
	}
}
