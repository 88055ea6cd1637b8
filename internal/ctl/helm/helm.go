// Package helm installs the embedded chart as an ordinary Helm release. Only
// cmd/ambientctl may import it: see install.Runner.
package helm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"
	"time"

	"helm.sh/helm/v4/pkg/action"
	"helm.sh/helm/v4/pkg/chart/common/util"
	"helm.sh/helm/v4/pkg/chart/loader/archive"
	chart "helm.sh/helm/v4/pkg/chart/v2"
	"helm.sh/helm/v4/pkg/chart/v2/loader"
	"helm.sh/helm/v4/pkg/cli/values"
	"helm.sh/helm/v4/pkg/kube"
	"helm.sh/helm/v4/pkg/release"
	"helm.sh/helm/v4/pkg/release/common"
	releasev1 "helm.sh/helm/v4/pkg/release/v1"
	"helm.sh/helm/v4/pkg/storage/driver"
	"helm.sh/helm/v4/pkg/strvals"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/ambientd/ambientd/charts"
	"github.com/ambientd/ambientd/internal/ctl/install"
	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/internal/sys/version"
)

// maxHistory is the helm program's default.
const maxHistory = 10

// Run is an install.Runner.
func Run(ctx context.Context, r install.Request) (install.Result, error) {
	// Under Helm's own name, either program can change what the other applied.
	kube.ManagedFieldsManager = "helm"
	flags := genericclioptions.NewConfigFlags(true)
	flags.KubeConfig, flags.Context, flags.Namespace = &r.Kubeconfig, &r.KubeContext, &r.Namespace
	config := action.NewConfiguration(action.ConfigurationSetLogger(slog.DiscardHandler))
	if err := config.Init(flags, r.Namespace, "secret"); err != nil {
		return install.Result{}, err
	}
	change := apply
	if r.Action == install.Uninstall {
		change = uninstall
	}
	changed, err := change(ctx, config, r)
	if errors.Is(err, driver.ErrReleaseNotFound) || errors.Is(err, driver.ErrNoDeployedReleases) {
		return install.Result{}, fmt.Errorf("namespace %s has no release %q: see -n, --release and \"ambientctl install\"", r.Namespace, r.Release)
	} else if err != nil {
		return install.Result{}, err
	}
	found, err := release.NewAccessor(changed)
	if err != nil {
		return install.Result{}, err
	}
	return install.Result{
		Release: found.Name(), Namespace: found.Namespace(), Number: found.Version(),
		Status: found.Status(), Notes: found.Notes(), Manifest: found.Manifest(),
	}, nil
}

func apply(ctx context.Context, config *action.Configuration, r install.Request) (release.Releaser, error) {
	embedded, err := loadChart()
	if err != nil {
		return nil, fmt.Errorf("reading the embedded chart: %w", err)
	}
	// A file of values may be standard input or a pipe, which can be read only once.
	merged, err := pace.Abandonable(ctx, func() (map[string]any, error) { return mergeValues(r) })
	if err != nil {
		return nil, err
	}
	dryRun := action.DryRunNone
	if r.DryRun {
		// The chart looks up which definitions the cluster has.
		dryRun = action.DryRunServer
	}
	if r.Wait {
		config.KubeClient = rolloutClient{config.KubeClient, r.AwaitRollout}
	}
	stored, err := config.Releases.Last(r.Release)
	if err != nil && !errors.Is(err, driver.ErrReleaseNotFound) {
		return nil, fmt.Errorf("looking for the release: %w", err)
	}
	last, exists := stored.(*releasev1.Release)
	if exists && last.Info.Status == common.StatusUninstalling {
		return nil, fmt.Errorf("the uninstall of release %q in %s did not finish: run \"ambientctl uninstall\" again", r.Release, r.Namespace)
	}
	if r.Action == install.Upgrade {
		// Helm would reuse the values of the last change that succeeded. But one that timed out or
		// was interrupted has been applied too, and going back behind it can downgrade the image.
		if exists && !r.ResetValues {
			merged = util.CoalesceTables(merged, last.Config)
		}
		a := action.NewUpgrade(config)
		a.Namespace, a.MaxHistory, a.ResetValues = r.Namespace, maxHistory, true
		a.DryRunStrategy, a.Timeout, a.WaitStrategy, a.WaitForJobs = dryRun, r.Timeout, waitStrategy(r), r.Wait
		return a.RunWithContext(ctx, r.Release, embedded, merged)
	}
	if exists {
		return nil, fmt.Errorf("namespace %s already has the release %q: use \"ambientctl upgrade\"", r.Namespace, r.Release)
	}
	run := func(dryRun action.DryRunStrategy) (release.Releaser, error) {
		a := action.NewInstall(config)
		a.Namespace, a.ReleaseName, a.CreateNamespace = r.Namespace, r.Release, true
		a.DryRunStrategy, a.Timeout, a.WaitStrategy, a.WaitForJobs = dryRun, r.Timeout, waitStrategy(r), r.Wait
		return a.RunWithContext(ctx, embedded, merged)
	}
	if r.Prepare != nil {
		if _, err := run(action.DryRunServer); err != nil {
			return nil, err
		}
		r.Prepare()
	}
	return run(dryRun)
}

func uninstall(ctx context.Context, config *action.Configuration, r install.Request) (release.Releaser, error) {
	a := action.NewUninstall(config)
	a.DryRun, a.DisableHooks, a.Timeout, a.WaitStrategy = r.DryRun, r.NoHooks, r.Timeout, waitStrategy(r)
	a.WaitOptions = []kube.WaitOption{kube.WithWaitContext(ctx)}
	a.DeletionPropagation = "background"
	if r.Wait {
		// A DaemonSet then lasts until its pods are gone.
		a.DeletionPropagation = "foreground"
	}
	response, err := a.Run(r.Release)
	if err != nil {
		return nil, err
	}
	return response.Release, nil
}

// rolloutClient puts a wait before Helm's own, which cannot tell a slow rollout from a failed one.
type rolloutClient struct {
	kube.Interface
	await func() error
}

func (c rolloutClient) GetWaiter(strategy kube.WaitStrategy) (kube.Waiter, error) {
	waiter, err := c.Interface.GetWaiter(strategy)
	return rolloutWaiter{waiter, c.await}, err
}

type rolloutWaiter struct {
	kube.Waiter
	await func() error
}

func (w rolloutWaiter) WaitWithJobs(resources kube.ResourceList, timeout time.Duration) error {
	deadline := time.Now().Add(timeout)
	if err := w.await(); err != nil {
		return err
	}
	return w.Waiter.WaitWithJobs(resources, max(time.Until(deadline), time.Second))
}

func waitStrategy(r install.Request) kube.WaitStrategy {
	if r.Wait {
		return kube.StatusWatcherStrategy
	}
	return kube.HookOnlyStrategy
}

func mergeValues(r install.Request) (map[string]any, error) {
	options := values.Options{ValueFiles: r.Files, Values: r.Set, StringValues: r.SetString}
	given, err := options.MergeValues(nil)
	if err != nil {
		return nil, fmt.Errorf("reading the values: %w", err)
	}
	defaults, err := strvals.ParseString(strings.Join(r.Defaults, ","))
	if err != nil {
		return nil, err
	}
	return loader.MergeMaps(defaults, given), nil
}

// loadChart returns the chart with this program's version as its default image tag.
func loadChart() (*chart.Chart, error) {
	var files []*archive.BufferedFile
	source := charts.Ambientd()
	err := fs.WalkDir(source, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := fs.ReadFile(source, path)
		files = append(files, &archive.BufferedFile{Name: path, Data: data})
		return err
	})
	if err != nil {
		return nil, err
	}
	loaded, err := loader.LoadFiles(files)
	if err == nil && version.ImageTag() != "" {
		loaded.Metadata.AppVersion = version.ImageTag()
	}
	return loaded, err
}
