package cniinstall

import (
	"fmt"
	"time"

	"github.com/ambientd/ambientd/internal/sys/pace"
)

const (
	// A restarting CNI may rewrite its file a few times. More than this many
	// times, each within conflictQuiet of the last, is a fight.
	conflictAfter = 4
	conflictQuiet = 15 * time.Second

	minBackoff = 250 * time.Millisecond
	// maxBackoff is below conflictQuiet, or our own pause would end the fight.
	maxBackoff = 8 * time.Second
)

// conflict tracks how often another program undoes the install.
type conflict struct {
	undone  int
	last    time.Time
	path    string
	suspect string
}

// record notes that path had to be written again.
func (c *conflict) record(now time.Time, path, suspect string) {
	if now.Sub(c.last) >= conflictQuiet {
		c.undone = 0
	}
	c.undone++
	c.last, c.path, c.suspect = now, path, suspect
}

// wait returns how much longer to hold off from writing.
func (c *conflict) wait(now time.Time) time.Duration {
	if c.undone <= conflictAfter {
		return 0
	}
	backoff := pace.Backoff{First: minBackoff, Max: maxBackoff}.Nth(c.undone - conflictAfter - 1)
	return max(0, c.last.Add(backoff).Sub(now))
}

// err describes the fight, or is nil if there is none.
func (c *conflict) err(now time.Time) error {
	if c.undone <= conflictAfter || now.Sub(c.last) >= conflictQuiet {
		return nil
	}
	return fmt.Errorf("conflict over %s: another program keeps undoing the install, so new pods can start uncaptured; %s", c.path, c.suspect)
}

// suspect advises on who is rewriting the target, judging by what is there now.
func suspect(c Config, n node, p plan) string {
	target, _ := n.file(p.target)
	if _, ok := target.list.find(c.replaces); ok {
		return "istio-cni seems to be running in ambient mode on this node: remove it or turn its ambient mode off"
	}
	for _, f := range n.files {
		if _, ok := f.list.find(plugin.isCilium); ok {
			return "Cilium does this unless cni.exclusive is false"
		}
	}
	if _, ok := target.list.find(plugin.isOurs); ok {
		return "check for a second ambientd agent on this node"
	}
	if p.mode == Chained && target.broken == nil && len(target.list.plugins) > 0 {
		return fmt.Sprintf("if that is the %q CNI, use an owned configuration (ISTIO_OWNED_CNI_CONFIG=true)", target.list.plugins[0].kind)
	}
	return "stop the program that manages this directory from touching the file"
}
