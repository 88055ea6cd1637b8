package redirect

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"unsafe"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/netns/redirect/internal/nft"
)

// What istio-cni calls its objects.
const (
	istioTablePrefix  = "istio-ambient-"
	istioPodChain     = "ISTIO_PRERT"
	istioOutputChain  = "ISTIO_OUTPUT" // a sidecar's rules have one too
	istioSidecarChain = "ISTIO_REDIRECT"
	istioHostChain    = "ISTIO_POSTRT"
)

func hasChain(chains []nft.ChainInfo, name string) bool {
	return slices.ContainsFunc(chains, func(c nft.ChainInfo) bool { return c.Name == name })
}

func istioTables(chains []nft.ChainInfo) []nft.TableID {
	var tables []nft.TableID
	for _, c := range chains {
		if strings.HasPrefix(c.Table.Name, istioTablePrefix) && !slices.Contains(tables, c.Table) {
			tables = append(tables, c.Table)
		}
	}
	return tables
}

func hasIstioIPTables(chains []nft.ChainInfo) bool {
	return hasChain(chains, istioPodChain) && !hasChain(chains, istioSidecarChain)
}

func hasIstio(chains []nft.ChainInfo) bool {
	return hasIstioIPTables(chains) || len(istioTables(chains)) > 0
}

// deleteIstio adds the removal of istio-cni's ambient rules in a pod to b.
func deleteIstio(conn *nft.Conn, b *nft.Batch, chains []nft.ChainInfo) error {
	for _, table := range istioTables(chains) {
		b.DeleteTable(table)
	}
	if !hasIstioIPTables(chains) {
		return nil
	}
	if err := deleteStrandedDrops(conn, b); err != nil {
		return err
	}
	return deleteChains(conn, b, chains, istioPodChain, istioOutputChain)
}

// deleteChains adds the removal of the named iptables-nft chains, and of the base chains' jumps to them. It reads no
// other chain: a node's nat table can hold a hundred thousand rules.
func deleteChains(conn *nft.Conn, b *nft.Batch, chains []nft.ChainInfo, names ...string) error {
	doomed := slices.DeleteFunc(slices.Clone(chains), func(c nft.ChainInfo) bool { return !slices.Contains(names, c.Name) })
	for _, c := range chains {
		if c.Hook.Type == "" || !slices.ContainsFunc(doomed, func(d nft.ChainInfo) bool { return d.Table == c.Table }) {
			continue
		}
		rules, err := conn.Rules(c.Table, c.Name)
		if err != nil {
			return err
		}
		for _, r := range rules {
			if slices.Contains(names, r.Target()) {
				b.DeleteRule(r)
			}
		}
	}
	for _, c := range doomed {
		b.FlushChain(c.Table, c.Name)
	}
	for _, c := range doomed {
		b.DeleteChain(c.Table, c.Name)
	}
	return nil
}

// deleteStrandedDrops undoes a crash of istio-cni, which drops all TCP and UDP while it rewrites a pod's rules. The
// drops have no label, so only the whole pattern counts: two at the head of each of the three filter chains.
func deleteStrandedDrops(conn *nft.Conn, b *nft.Batch) error {
	isDrop := func(r nft.RuleInfo) bool {
		return slices.ContainsFunc([]byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP}, func(number byte) bool {
			// Some releases of iptables read the protocol from the IPv4 header.
			inHeader := nft.Rule{
				&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 9, Len: 1},
				compare(expr.CmpOpEq, []byte{number}),
			}
			return r.Is(rule(protocol(number), drop())) || r.Is(rule(inHeader, drop()))
		})
	}
	for _, family := range []uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6} {
		var drops []nft.RuleInfo
		for _, chain := range []string{"INPUT", "FORWARD", "OUTPUT"} {
			rules, err := conn.Rules(nft.TableID{Family: family, Name: "filter"}, chain)
			if err != nil {
				return err
			}
			if len(rules) >= 2 && isDrop(rules[0]) && isDrop(rules[1]) {
				drops = append(drops, rules[:2]...)
			}
		}
		if len(drops) == 6 {
			for _, r := range drops {
				b.DeleteRule(r)
			}
		}
	}
	return nil
}

// hasLegacyChain reports whether legacy iptables holds a chain in the calling thread's namespace.
func hasLegacyChain(table, chain string) (bool, error) {
	for _, f := range []struct {
		names         string
		domain, level int
	}{{"ip_tables_names", unix.AF_INET, unix.SOL_IP}, {"ip6_tables_names", unix.AF_INET6, unix.SOL_IPV6}} {
		// Asking for a table creates it, so ask only for one that is listed.
		names, err := os.ReadFile("/proc/thread-self/net/" + f.names)
		// The list is unreadable in a namespace that was made together with its user namespace.
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
			return false, err
		}
		if !slices.Contains(strings.Fields(string(names)), table) {
			continue
		}
		entries, err := legacyEntries(f.domain, f.level, table)
		if err != nil && !absent(err) {
			return false, fmt.Errorf("read the legacy iptables table %s: %w", table, err)
		}
		if bytes.Contains(entries, []byte(chain+"\x00")) {
			return true, nil
		}
	}
	return false, nil
}

// legacyEntries returns a table in the kernel's form, in which a chain starts with an entry that holds its name.
func legacyEntries(domain, level int, table string) ([]byte, error) {
	// From linux/netfilter_ipv4/ip_tables.h: struct ipt_getinfo ends with the size, and struct ipt_get_entries is a
	// name, a size and the aligned entries.
	const getInfo, getEntries, infoLen, nameLen, entriesOffset = 64, 65, 84, 32, 40
	fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	get := func(option int, buf []byte) error {
		copy(buf, table)
		size := uint32(len(buf))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option),
			uintptr(unsafe.Pointer(&buf[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 {
			return errno
		}
		return nil
	}
	info := make([]byte, infoLen)
	if err := get(getInfo, info); err != nil {
		return nil, err
	}
	size := binary.NativeEndian.Uint32(info[infoLen-4:])
	entries := make([]byte, entriesOffset+int(size))
	binary.NativeEndian.PutUint32(entries[nameLen:], size)
	return entries, get(getEntries, entries)
}
