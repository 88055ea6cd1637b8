package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

const clusterDomain = "cluster.local"

// mountResolver lays the resolv.conf of a pod in namespace, or of a node if that
// is empty, over the machine's. It also hides the machine's resolver daemons,
// which would answer over their sockets whatever the network.
func (s *supervisor) mountResolver(namespace string) error {
	search := "svc." + clusterDomain + " " + clusterDomain
	if namespace != "" {
		search = namespace + ".svc." + clusterDomain + " " + search
	}
	content := fmt.Sprintf("search %s\nnameserver %s\noptions ndots:5\n", search, netip.MustParseAddrPort(DNSAddr).Addr())
	file := s.path(etcName, "resolv.conf."+namespace)
	if _, err := os.Stat(file); err != nil {
		if err := errors.Join(os.MkdirAll(s.path(etcName), 0o700), os.WriteFile(file, []byte(content), 0o644)); err != nil {
			return err
		}
	}
	if err := unix.Mount(file, "/etc/resolv.conf", "", unix.MS_BIND, ""); err != nil && !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("mounting the sandbox's resolv.conf: %w", err)
	}
	for _, socket := range []string{"/run/systemd/resolve/io.systemd.Resolve", "/run/nscd/socket"} {
		_ = unix.Mount(os.DevNull, socket, "", unix.MS_BIND, "")
	}
	return nil
}

// serveDNS stands in for the cluster's DNS. It knows Services and nothing else.
func (s *supervisor) serveDNS() error {
	udp, err := net.ListenPacket("udp", DNSAddr)
	if err != nil {
		return err
	}
	tcp, err := net.Listen("tcp", DNSAddr)
	if err != nil {
		udp.Close()
		return err
	}
	context.AfterFunc(s.ctx, func() { udp.Close(); tcp.Close() })
	for _, server := range []*dns.Server{{PacketConn: udp}, {Listener: tcp}} {
		server.Handler = dns.HandlerFunc(s.answerDNS)
		s.tasks.Go(func() { _ = server.ActivateAndServe() })
	}
	return nil
}

func (s *supervisor) answerDNS(w dns.ResponseWriter, query *dns.Msg) {
	answer := new(dns.Msg).SetReply(query)
	answer.Authoritative, answer.RecursionAvailable = true, true
	for _, question := range query.Question {
		ips, ok := s.lookUp(strings.ToLower(question.Name))
		if !ok {
			answer.Rcode = dns.RcodeNameError
		}
		header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: 5}
		for _, ip := range ips {
			if ip.Is4() && question.Qtype == dns.TypeA {
				answer.Answer = append(answer.Answer, &dns.A{Hdr: header, A: ip.AsSlice()})
			} else if ip.Is6() && question.Qtype == dns.TypeAAAA {
				answer.Answer = append(answer.Answer, &dns.AAAA{Hdr: header, AAAA: ip.AsSlice()})
			}
		}
	}
	if w.LocalAddr().Network() == "udp" {
		answer.Truncate(dns.MinMsgSize)
	}
	_ = w.WriteMsg(answer)
}

// lookUp gives a Service's cluster addresses, or its pods' if it is headless.
func (s *supervisor) lookUp(name string) (ips []netip.Addr, found bool) {
	host, inCluster := strings.CutSuffix(name, ".svc."+clusterDomain+".")
	serviceName, namespace, _ := strings.Cut(host, ".")
	service, found := s.services.Get(namespace, serviceName)
	if !inCluster || !found {
		return nil, false
	}
	if service.Spec.ClusterIP != corev1.ClusterIPNone {
		for _, text := range service.Spec.ClusterIPs {
			if ip, err := netip.ParseAddr(text); err == nil {
				ips = append(ips, ip)
			}
		}
		return ips, true
	}
	selector := labels.SelectorFromSet(service.Spec.Selector)
	for _, pod := range s.podObjects.List() {
		if pod.Namespace == namespace && !selector.Empty() && selector.Matches(labels.Set(pod.Labels)) {
			podIPs, _ := requestedIPs(pod)
			ips = append(ips, podIPs...)
		}
	}
	ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool {
		family := corev1.IPv6Protocol
		if ip.Is4() {
			family = corev1.IPv4Protocol
		}
		return !slices.Contains(service.Spec.IPFamilies, family)
	})
	return ips, len(ips) > 0
}
