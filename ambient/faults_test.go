package ambient

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/testkit/expect"
	"github.com/ambientd/ambientd/internal/testkit/nstest"
	"github.com/ambientd/ambientd/netns"
	"github.com/ambientd/ambientd/netns/redirect"
)

func deleteLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	return netlink.LinkDel(link)
}

// blockRules makes the kernel refuse any change to the agent's table in ns, by
// putting a table of that name there that another socket owns. The table goes
// when the returned function closes the socket.
func blockRules(t *testing.T, ns *netns.NS) (unblock func()) {
	t.Helper()
	unblock = blockTable(t, ns, "ambientd")
	expect.Equal(t, "the table is there", slices.Contains(strings.Fields(tables(t, ns)), "ambientd"), true)
	return unblock
}

// blockTable makes a table that nobody can change or delete. Unblocking deletes it.
func blockTable(t *testing.T, ns *netns.NS, table string) (unblock func()) {
	t.Helper()
	fd, err := ns.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER)
	expect.NoError(t, err)
	unblock = sync.OnceFunc(func() { unix.Close(fd) })
	t.Cleanup(unblock)

	var batch []byte
	add := func(kind int, family uint8, attributes ...*nl.RtAttr) {
		request := nl.NewNetlinkRequest(kind, 0)
		request.AddData(&nl.Nfgenmsg{NfgenFamily: family, ResId: nl.Swap16(unix.NFNL_SUBSYS_NFTABLES)})
		for _, attribute := range attributes {
			request.AddData(attribute)
		}
		batch = append(batch, request.Serialize()...)
	}
	const subsystem, owned = unix.NFNL_SUBSYS_NFTABLES << 8, 2
	name := nl.NewRtAttr(unix.NFTA_TABLE_NAME, nl.ZeroTerminated(table))
	add(unix.NFNL_MSG_BATCH_BEGIN, 0)
	add(subsystem|unix.NFT_MSG_NEWTABLE, unix.NFPROTO_INET, name)
	add(subsystem|unix.NFT_MSG_DELTABLE, unix.NFPROTO_INET, name)
	add(subsystem|unix.NFT_MSG_NEWTABLE, unix.NFPROTO_INET, name, nl.NewRtAttr(unix.NFTA_TABLE_FLAGS, nl.BEUint32Attr(owned)))
	add(subsystem|unix.NFT_MSG_NEWCHAIN, unix.NFPROTO_INET, name, nl.NewRtAttr(unix.NFTA_CHAIN_NAME, nl.ZeroTerminated("stuck")))
	add(unix.NFNL_MSG_BATCH_END, 0)
	expect.NoError(t, unix.Sendto(fd, batch, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}))
	return unblock
}

// writeIstioRules redirects outbound TCP from a table of istio-cni's name.
func writeIstioRules(t *testing.T, ns *netns.NS) {
	t.Helper()
	editRules(t, ns, func(conn *nftables.Conn) {
		table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "istio-ambient-nat"})
		chain := conn.AddChain(&nftables.Chain{
			Table: table, Name: "output", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityNATDest,
		})
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
			&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{unix.IPPROTO_TCP}},
			&expr.Immediate{Register: 1, Data: binaryutil.BigEndian.PutUint16(redirect.OutboundPort)},
			&expr.Redir{RegisterProtoMin: 1},
		}})
	})
}

// showInProc gives the pod a process in the node's /proc, in a systemd cgroup.
func (p *testPod) showInProc() {
	t := p.n.t
	dir := filepath.Join(p.n.args.ProcDir, fmt.Sprint(1000+p.n.serial.Add(1)))
	expect.NoError(t, os.MkdirAll(filepath.Join(dir, "ns"), 0o755))
	cgroup := "0::/../../kubepods-pod" + strings.ReplaceAll(p.uid, "-", "_") + ".slice/cri-containerd-" + strings.Repeat("a", 64) + ".scope\n"
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "cgroup"), []byte(cgroup), 0o644))
	expect.NoError(t, os.WriteFile(filepath.Join(dir, "stat"), []byte("1 (pause) S"+strings.Repeat(" 1", 30)), 0o644))
	expect.NoError(t, os.Symlink(nstest.Mount(t, p.ns, dir), filepath.Join(dir, "ns/net")))
}

// holds counts this process's descriptors for a namespace, less the test's own.
func holds(t *testing.T, ns *netns.NS) int {
	entries, err := os.ReadDir("/proc/self/fd")
	expect.NoError(t, err)
	count := -1
	for _, entry := range entries {
		if id, ok := idAt("/proc/self/fd/" + entry.Name()); ok && id == ns.ID() {
			count++
		}
	}
	return count
}

// keepChecking runs check again and again, until the returned function is called.
func keepChecking(t *testing.T, check func() error) (stop func()) {
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for {
			if err := check(); err != nil {
				t.Error(err)
				return
			}
			select {
			case <-done:
				return
			case <-time.After(2 * time.Millisecond):
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		running.Wait()
	})
	t.Cleanup(stop)
	return stop
}

// staysInMesh fails the test if a connection, lookup or probe of the pods misses, until stop is called.
func staysInMesh(t *testing.T, pods ...*testPod) (stop func()) {
	next := 0
	return keepChecking(t, func() error {
		p := pods[next%len(pods)]
		next++
		if got := [...]string{p.dialOut(), p.lookUp(), p.probe()}; got != [...]string{outbound, proxyDNS, probed} {
			return fmt.Errorf("%s: a connection, a lookup and a probe gave %q", p.name, got)
		}
		return nil
	})
}
