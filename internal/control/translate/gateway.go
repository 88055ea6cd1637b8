package translate

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/ambientd/ambientd/internal/kube/crd"
	"github.com/ambientd/ambientd/internal/mesh/xds/workload"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

const (
	labelNetwork     = "topology.istio.io/network"
	labelGatewayName = "gateway.networking.k8s.io/gateway-name"
)

// waypoint is a Gateway that has an address.
type waypoint struct {
	ref
	address  *workload.GatewayAddress
	binding  *workload.ApplicationTunnel
	traffic  string // service, workload, all or none
	allowed  crd.RouteNamespaces
	accounts []string // of its pods, when waypoints are allowed automatically
}

func (w *waypoint) equal(other *waypoint) bool {
	return proto.Equal(w.address, other.address) && proto.Equal(w.binding, other.binding) && w.traffic == other.traffic &&
		reflect.DeepEqual(w.allowed, other.allowed) && slices.Equal(w.accounts, other.accounts)
}

// networkGateway is one address of the way into another network.
type networkGateway struct {
	network, address   string
	port               uint32
	namespace, account string
}

// resolveGateways works out all Gateways anew. There are few and they seldom
// change, but any workload or service can name one.
func (t *Translator) resolveGateways() {
	network := t.namespace(t.options.SystemNamespace).Labels[labelNetwork]
	waypoints := map[ref]*waypoint{}
	var networkGateways []networkGateway
	for _, gateway := range t.gateways.sorted() {
		if len(gateway.Status.Addresses) > 0 && t.discovered(gateway.Namespace) {
			waypoints[refOf(gateway)] = t.newWaypoint(gateway, network)
			networkGateways = append(networkGateways, remoteGateways(gateway)...)
		}
	}
	if network != t.network || !slices.Equal(networkGateways, t.networkGateways) || !maps.EqualFunc(waypoints, t.waypoints, (*waypoint).equal) {
		t.network, t.waypoints, t.networkGateways, t.allStale = network, waypoints, networkGateways, true
	}
}

func (t *Translator) newWaypoint(gateway *crd.Gateway, network string) *waypoint {
	const labelFor, annotationBinding = "istio.io/waypoint-for", "ambient.istio.io/waypoint-inbound-binding"
	class := cmp.Or(t.classes.get(ref{name: gateway.Spec.GatewayClassName}), &crd.GatewayClass{})
	w := &waypoint{
		ref:      refOf(gateway),
		traffic:  firstLabel(gateway.Labels, firstLabel(class.Labels, "service", labelFor), labelFor),
		binding:  parseBinding(firstLabel(gateway.Annotations, class.Annotations[annotationBinding], annotationBinding)),
		accounts: sets.List(sets.New(t.accountsOf[refOf(gateway)]...)),
	}
	addresses := gateway.Status.Addresses
	i := slices.IndexFunc(addresses, isHostnameAddress)
	if i < 0 {
		i = slices.IndexFunc(addresses, isIPAddress)
	}
	if i >= 0 {
		w.address = gatewayAddress(gateway.Namespace, network, addresses[i].Value, wellknown.HBONEPort)
	}

	listeners := gateway.Spec.Listeners
	i = slices.IndexFunc(listeners, func(l crd.Listener) bool {
		if port := w.binding.GetPort(); port != 0 {
			return l.Port == port
		}
		return w.binding.GetProtocol() == workload.ApplicationTunnel_PROXY && l.Protocol == "istio.io/PROXY"
	})
	if i < 0 {
		i = slices.IndexFunc(listeners, func(l crd.Listener) bool { return l.Protocol == "HBONE" && l.Port == wellknown.HBONEPort })
	}
	if i >= 0 {
		w.allowed = listeners[i].AllowedRoutes.Namespaces
	}
	return w
}

func isHostnameAddress(a crd.GatewayAddress) bool { return a.Type == "Hostname" }

func isIPAddress(a crd.GatewayAddress) bool {
	_, err := netip.ParseAddr(a.Value)
	return err == nil && (a.Type == "IPAddress" || a.Type == "")
}

// parseBinding reads PROXY or NONE with an optional /port.
func parseBinding(text string) *workload.ApplicationTunnel {
	name, portText, _ := strings.Cut(text, "/")
	protocol, known := workload.ApplicationTunnel_Protocol_value[name]
	if !known || strings.Contains(portText, "/") {
		return nil
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		port = 0
	}
	return &workload.ApplicationTunnel{Protocol: workload.ApplicationTunnel_Protocol(protocol), Port: uint32(port)}
}

func gatewayAddress(namespace, network, address string, port uint32) *workload.GatewayAddress {
	out := &workload.GatewayAddress{HboneMtlsPort: port}
	if ip, err := netip.ParseAddr(address); err == nil {
		out.Destination = &workload.GatewayAddress_Address{Address: &workload.NetworkAddress{Network: network, Address: ip.AsSlice()}}
	} else {
		out.Destination = &workload.GatewayAddress_Hostname{Hostname: &workload.NamespacedHostname{Namespace: namespace, Hostname: address}}
	}
	return out
}

func remoteGateways(gateway *crd.Gateway) (out []networkGateway) {
	const class = "istio-remote"
	network := gateway.Labels[labelNetwork]
	listener := slices.IndexFunc(gateway.Spec.Listeners, func(l crd.Listener) bool { return l.Protocol == "HBONE" && validPort(l.Port) })
	if gateway.Spec.GatewayClassName != class || network == "" || listener < 0 {
		return nil
	}
	for _, address := range gateway.Status.Addresses {
		if isHostnameAddress(address) || isIPAddress(address) {
			out = append(out, networkGateway{
				network:   network,
				address:   address.Value,
				port:      gateway.Spec.Listeners[listener].Port,
				namespace: gateway.Namespace,
				account:   cmp.Or(gateway.Annotations["gateway.istio.io/service-account"], gateway.Name+"-"+class),
			})
		}
	}
	return out
}

func (t *Translator) networkGatewayOf(network string) *workload.GatewayAddress {
	for _, g := range t.networkGateways {
		if g.network == network {
			return gatewayAddress(g.namespace, network, g.address, g.port)
		}
	}
	return nil
}

func (t *Translator) networkGatewayWorkloads() (out []*workload.Workload) {
	for _, g := range t.networkGateways {
		uid := fmt.Sprintf("NetworkGateway/%s/%s/%d", g.network, g.address, g.port)
		w := &workload.Workload{
			Uid:            uid,
			Name:           uid,
			Namespace:      g.namespace,
			ServiceAccount: g.account,
			Network:        g.network,
			TrustDomain:    t.trustDomain(),
			Addresses:      parseAddresses([]string{g.address}),
		}
		if w.Addresses == nil {
			w.Hostname = g.address
		}
		out = append(out, w)
	}
	return out
}
