package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"

	"github.com/miekg/dns"
)

var errNotFound = errors.New("not found")

// zone is svc.cluster.local. No other name exists.
type zone struct {
	server string
	client *http.Client
	last   sync.Map // name -> []string
}

func (z *zone) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	q := query.Question[0] // the server admits only queries with one question
	addresses, err := z.lookup(strings.ToLower(q.Name))
	if errors.Is(err, errNotFound) {
		reply.Rcode = dns.RcodeNameError
	} else if err != nil {
		reply.Rcode = dns.RcodeServerFailure
	}
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: 5}
	for _, address := range addresses {
		switch ip := net.ParseIP(address); {
		case q.Qtype == dns.TypeA && ip.To4() != nil:
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: ip})
		case q.Qtype == dns.TypeAAAA && ip != nil && ip.To4() == nil:
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: ip})
		}
	}
	if w.LocalAddr().Network() == "udp" {
		reply.Truncate(dns.MinMsgSize)
	}
	_ = w.WriteMsg(reply) // the client asks again
}

func (z *zone) lookup(name string) ([]string, error) {
	short, ok := strings.CutSuffix(name, ".svc.cluster.local.")
	labels := strings.Split(short, ".")
	if !ok || len(labels) != 2 {
		return nil, errNotFound
	}
	addresses, err := z.addresses(url.PathEscape(labels[1]), url.PathEscape(labels[0]))
	if err == nil {
		z.last.Store(name, addresses)
	} else if errors.Is(err, errNotFound) {
		z.last.Delete(name)
	} else if last, ok := z.last.Load(name); ok {
		return last.([]string), nil
	}
	return addresses, err
}

// addresses returns a Service's cluster IPs, or if it is headless those of its ready endpoints.
func (z *zone) addresses(namespace, name string) ([]string, error) {
	service, err := get[struct{ Spec struct{ ClusterIPs []string } }](z, "/api/v1/namespaces/"+namespace+"/services/"+name)
	if ips := service.Spec.ClusterIPs; err != nil || len(ips) == 0 || ips[0] != "None" {
		return ips, err
	}
	type endpoint struct {
		Addresses  []string
		Conditions struct{ Ready *bool }
	}
	type slice struct{ Endpoints []endpoint }
	list, err := get[struct{ Items []slice }](z,
		"/apis/discovery.k8s.io/v1/namespaces/"+namespace+"/endpointslices?labelSelector=kubernetes.io/service-name%3D"+name)
	var addresses []string
	for _, s := range list.Items {
		for _, e := range s.Endpoints {
			if e.Conditions.Ready == nil || *e.Conditions.Ready {
				addresses = append(addresses, e.Addresses...)
			}
		}
	}
	return addresses, err
}

func get[T any](z *zone, path string) (object T, err error) {
	resp, err := z.client.Get(z.server + path)
	if err != nil {
		return object, err
	}
	defer resp.Body.Close()
	switch resp.StatusCode {
	case http.StatusOK:
		err = json.NewDecoder(resp.Body).Decode(&object)
	case http.StatusNotFound:
		err = errNotFound
	default:
		err = fmt.Errorf("%s: %s", path, resp.Status)
	}
	return object, err
}
