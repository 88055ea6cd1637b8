package vm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

// repairInterval is how soon rules that a firewall reload has flushed come back.
const repairInterval = 2 * time.Second

// Capture keeps this machine's traffic redirected to the proxy until ctx ends.
//
// It starts once the machine has a certificate, so that a bad bundle does not cut the machine off.
// It leaves the rules in place, so that no traffic escapes while the proxy restarts. Release removes them.
func (m *Machine) Capture(ctx context.Context, hasCertificate func() bool, log *slog.Logger) error {
	for _, warning := range m.Warnings {
		log.Warn(warning)
	}
	return onHost(func(r *redirect.Redirector, host *netns.NS) error {
		for !m.joined(hasCertificate) {
			if !pace.Sleep(ctx, 50*time.Millisecond) {
				return nil
			}
		}
		if err := r.Apply(host, m.Rules); err != nil {
			return fmt.Errorf("capture this machine's traffic: %w", err)
		}
		log.Info("capturing this machine's traffic", "dns", m.Rules.DNS, "excludedInboundPorts", m.Rules.ExcludeInboundPorts)
		for pace.Sleep(ctx, repairInterval) {
			err := r.Verify(host, m.Rules)
			if errors.Is(err, redirect.ErrDrift) {
				log.Warn("repairing the capture rules", "drift", err)
				err = r.Apply(host, m.Rules)
			}
			if err != nil {
				log.Error("cannot check or repair the capture rules", "error", err)
			}
		}
		return nil
	})
}

// Release takes this machine out of the mesh by removing the capture rules.
func Release() error {
	return onHost(func(r *redirect.Redirector, host *netns.NS) error { return r.Remove(host) })
}

// The backend is nftables, because a machine's interfaces come and go and the eBPF one attaches to each.
func onHost(do func(*redirect.Redirector, *netns.NS) error) error {
	host, err := netns.Host()
	if err != nil {
		return err
	}
	defer host.Close()
	r, err := redirect.New(redirect.NFTables)
	if err != nil {
		return fmt.Errorf("capture needs nftables and CAP_NET_ADMIN: %w", err)
	}
	defer r.Close()
	return do(r, host)
}
