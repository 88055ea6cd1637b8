package proxy

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ambientd/ambientd/internal/datapath/tunnel"
	"github.com/ambientd/ambientd/internal/mesh"
	"github.com/ambientd/ambientd/internal/sys/nfqueue"
	"github.com/ambientd/ambientd/internal/sys/wellknown"
)

// A proxy may not know that an address is an enrolled pod's: the pod is new, or control is out of reach. No payload
// crosses in clear even then:
//
//  1. A plain dial to an address that could be a pod's offers a tunnel, by the class of its SYN.
//  2. The far proxy, which holds that SYN, refuses it.
//  3. The near proxy answers any refusal of an offer with a tunnel to the same address and port (appport.go). It takes
//     any identity of the trust domain there, as plaintext would have taken anybody.
//  4. If that is refused too, nothing listens, and the client is told so.

// offerWait is how long step 3 may take to connect. A host may limit the rate of its refusals.
const offerWait = 3 * time.Second

// mayOffer reports whether a plain dial could reach a pod that is enrolled unbeknown to us.
func (o *outbound) mayOffer() bool {
	w := o.route.Workload
	if o.plainOnly || o.Outside && o.Host != "" {
		return false
	}
	return w != nil && !w.HostNetwork && !o.Outside || mesh.MayBePod(o.Source.Addr(), o.Actual.Addr())
}

// takesOffer reports whether a SYN comes from a proxy that would sooner tunnel. The source must be a known workload,
// since a stranger's application may happen to use the class.
func (pod *pod) takesOffer(syn *nfqueue.SYN) bool {
	if syn.Queue != wellknown.InboundQueue || !wellknown.OffersTunnel(syn.Class) {
		return false
	}
	snapshot := pod.proxy.store.Snapshot()
	own := pod.workload(snapshot)
	return (own == nil || own.AppTunnel == nil) && snapshot.WorkloadAt(pod.proxy.config.Network, syn.Source.Addr()) != nil
}

// offerRefused is step 3.
func (o *outbound) offerRefused(refusal error) {
	plain := o.route
	o.Protocol, o.route.Protocol = mesh.HBONE, mesh.HBONE
	o.route.Authority = netip.AddrPortFrom(unspecifiedLike(o.Actual.Addr()), o.Actual.Port()).String()
	o.shard.pool.Get(poolKey{Source: o.source.Identity, Address: o.Actual, AppPort: true}, func(t *tunnel.Tunnel, err error) {
		_, unconnected := errors.AsType[*dialError](err)
		if !unconnected && !errors.Is(err, errNoGreeting) {
			o.Outside = o.Outside && err != nil // It has proved to be of the mesh.
			o.request(t, err)
			return
		}
		o.Protocol, o.route = mesh.TCP, plain
		if unconnected || o.over {
			o.hopFailed(refusal)
		} else { // The server has just begun to listen, or has just left the mesh.
			o.plainOnly = true
			o.connect()
		}
	})
}

// unknownPeer reports whether the key is that of step 3.
func (k poolKey) unknownPeer() bool { return k.AppPort && k.Identities == "" }

func isRefusal(err error) bool { return errors.Is(err, unix.ECONNREFUSED) }
