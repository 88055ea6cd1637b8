package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/ambientd/ambientd/internal/kube"
	"github.com/ambientd/ambientd/internal/kube/resource"
)

// The chart runs this before an uninstall. Helm would otherwise delete the
// agents' permissions and the proxies while the agents still need both.
func newRetireCommand() *cobra.Command {
	var (
		config  kube.Config
		timeout time.Duration
	)
	cmd := &cobra.Command{
		Use:    "retire NAMESPACE DAEMONSET",
		Short:  "Delete the agents' DaemonSet and wait until they have freed their nodes",
		Hidden: true,
		Args:   cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			config.Log = slog.Default()
			client, err := kube.New(config)
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			return retire(ctx, client, config.Log, args[0], args[1])
		},
	}
	cmd.Flags().StringVar(&config.Kubeconfig, "kubeconfig", "", "the cluster to use, if not the one that this runs in")
	cmd.Flags().DurationVar(&timeout, "timeout", time.Minute, "how long to wait for the agents")
	return cmd
}

func retire(ctx context.Context, client *kube.Client, log *slog.Logger, namespace, name string) error {
	daemonSet, err := kube.Get(ctx, client, resource.DaemonSets, namespace, name)
	if err == nil {
		err = kube.Delete(ctx, client, resource.DaemonSets, namespace, name)
	}
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("delete the DaemonSet %s/%s: %w", namespace, name, err)
	}
	agents := resource.Filter{Namespace: namespace, Labels: metav1.FormatLabelSelector(daemonSet.Spec.Selector)}
	var nodes []string
	err = wait.PollUntilContextCancel(ctx, 500*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		pods, err := kube.List(ctx, client, resource.Pods, agents)
		if err != nil {
			log.Warn("cannot list the agents", "error", err)
			return false, nil
		}
		nodes = nodes[:0]
		for _, pod := range pods {
			nodes = append(nodes, pod.Spec.NodeName)
		}
		return len(pods) == 0, nil
	})
	// A node that is down must not hold up the uninstall for ever.
	if errors.Is(err, context.DeadlineExceeded) {
		log.Warn(`some agents have not ended; their nodes may need "ambientd cleanup"`, "nodes", nodes)
		return nil
	}
	return err
}
