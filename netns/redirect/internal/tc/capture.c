//go:build ignore

// Capture with neither NAT nor conntrack. The kernel's socket table says which connections are the proxy's.
//
//  1. from_pod, on an interface's egress, turns what the application sends to the proxy around to lo.
//  2. on_loopback gives such a SYN to the outbound listener, and rewrites DNS to and from the DNS listener.
//  3. to_pod, on an interface's ingress, gives a SYN from outside to the inbound listener.
//
// Settings are constants, so the verifier removes what a pod does not use.

#include "packet.h"

#define OUTBOUND_PORT 15001
#define INBOUND_PORT 15006
#define DNS_PORT 15053
#define NAME_SERVER_PORT 53
#define PROXY_MARK 0x539
#define RETURN_MARK 0x111
#define MARK_MASK 0xfff
#define LOOPBACK_INDEX 1

// A SYN that meets TIME_WAIT has this in its priority, with the listener's port. A rule of the guard reads it.
#define REOPENING (PROXY_MARK << 16)
// A packet that has left through an excluded interface has this as its tc_index, for the interface's parent to read.
#define EXCLUDED_ABOVE PROXY_MARK

// NEXT lets the interface's other programs run.
#define NEXT TC_ACT_UNSPEC
#define DROP TC_ACT_SHOT

#define MAX_PORTS 66
#define MAX_CIDRS 66

struct cidr {
	__u8 addr[16], mask[16];
	__u32 ipv6;
};

struct exclusions {
	__u32 port_count, cidr_count;
	__u16 ports[MAX_PORTS];
	struct cidr cidrs[MAX_CIDRS];
};

struct settings {
	__u32 link_header;
	bool ipv6, dns;
	bool excluded_interface, virtual_interface;
	bool leaving; // no new connection is captured
	struct exclusions exclusions; // for the direction that the program captures
};

const volatile struct settings settings;

// captured tags the application's sockets. Their data then never reaches the wire, even if the proxy's end is gone.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, __u32);
} captured SEC(".maps");

// The proxy of a later release reads this map too, so the layout is fixed.
struct query {
	struct address client;
	__be16 port, id;
	__u32 protocol;
};

// name_servers remembers where a DNS query was going, so that the reply can come from there.
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 16384);
	__type(key, struct query);
	__type(value, struct address);
} name_servers SEC(".maps");

// The proxy dials the application from a plaintext client's address. If the client then uses the same source port, its
// connection would have the addresses and ports of that dial. It gets an alias of the pod's address as its destination
// instead, for as long as the proxy has a socket for it. aliases leads back to the address, and each packet renews that.
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 4096);
	__type(key, struct address);
	__type(value, struct address);
} aliases SEC(".maps");

// In 0.0.0.0/8 or 100::/32. The proxy knows this form too.
INLINE __be32 alias_word(__be32 first, bool ipv6)
{
	return ipv6 ? bpf_htonl(0x01000000) : first & bpf_htonl(0x00ffffff);
}

// is_from_alias is cheap, since it runs for each packet of each tunnel.
INLINE bool is_from_alias(struct __sk_buff *skb)
{
	bool ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	__u32 offset = ipv6 ? offsetof(struct ipv6hdr, saddr) : offsetof(struct iphdr, saddr);
	__be32 first;
	return !bpf_skb_load_bytes(skb, settings.link_header + offset, &first, sizeof(first)) && first == alias_word(first, ipv6);
}

INLINE int undo_alias(struct __sk_buff *skb)
{
	struct packet p = {};
	if (parse(skb, &p, settings.link_header, settings.ipv6) != PARSED || p.protocol != IPPROTO_TCP)
		return NEXT;
	struct address alias = p.addr[SOURCE], *real = bpf_map_lookup_elem(&aliases, &alias);
	return !real || set_address(skb, &p, SOURCE, *real) ? DROP : NEXT;
}

// has_local_sender reports whether a socket in this namespace has the packet's source as its own end.
INLINE bool has_local_sender(struct __sk_buff *skb, const struct packet *p)
{
	struct packet back = {.ipv6 = p->ipv6};
	back.addr[SOURCE] = p->addr[DESTINATION];
	back.port[SOURCE] = p->port[DESTINATION];
	struct bpf_sock *sk = find_socket(skb, &back, &p->addr[SOURCE], port_of(p, SOURCE));
	if (!sk)
		return false;
	bool open = sk->state != BPF_TCP_LISTEN && sk->state != BPF_TCP_TIME_WAIT;
	bpf_sk_release(sk);
	return open;
}

INLINE long alias_if_taken(struct __sk_buff *skb, struct packet *p)
{
	struct address real = p->addr[DESTINATION], alias = real;
	alias.words[0] = alias_word(real.words[0], p->ipv6);
	if (!has_connection(skb, p, &alias, port_of(p, DESTINATION)) && !has_local_sender(skb, p))
		return 0;
	return bpf_map_update_elem(&aliases, &alias, &real, BPF_ANY) || set_address(skb, p, DESTINATION, alias);
}

INLINE bool has_mark(__u32 mark, __u32 want)
{
	return (mark & MARK_MASK) == want;
}

INLINE void deliver_locally(struct __sk_buff *skb)
{
	skb->mark = (skb->mark & ~MARK_MASK) | RETURN_MARK;
}

INLINE bool excluded(const struct packet *p, enum side remote)
{
	const volatile struct exclusions *e = &settings.exclusions;
	const __be32 *a = p->addr[remote].words;
	if (settings.excluded_interface || (settings.leaving && (p->opens || p->protocol == IPPROTO_UDP)))
		return true;
	for (__u32 i = 0; i < MAX_PORTS && i < e->port_count; i++)
		if (e->ports[i] == port_of(p, DESTINATION))
			return true;
	for (__u32 i = 0; i < MAX_CIDRS && i < e->cidr_count; i++) {
		const volatile __be32 *net = (void *)e->cidrs[i].addr, *mask = (void *)e->cidrs[i].mask;
		if (!((e->cidrs[i].ipv6 ^ p->ipv6) | ((a[0] & mask[0]) ^ net[0]) | ((a[1] & mask[1]) ^ net[1]) |
		      ((a[2] & mask[2]) ^ net[2]) | ((a[3] & mask[3]) ^ net[3])))
			return true;
	}
	return false;
}

INLINE bool is_dns(const struct packet *p)
{
	return settings.dns && port_of(p, DESTINATION) == NAME_SERVER_PORT;
}

INLINE bool has_dns_connection(struct __sk_buff *skb, const struct packet *p)
{
	struct address local = localhost(p);
	return has_connection(skb, p, &local, DNS_PORT);
}

// refuse answers a SYN as a closed port does. The answer goes through the SYN's own interface, where rp_filter expects it.
INLINE int refuse(struct __sk_buff *skb, const struct packet *p, __u64 direction)
{
	return make_reset(skb, p, settings.link_header) ? DROP : bpf_redirect(skb->ifindex, direction);
}

INLINE bool has_listener(struct __sk_buff *skb, const struct packet *p, __u16 port)
{
	struct bpf_sock *sk = find_socket(skb, p, &p->addr[DESTINATION], port);
	if (!sk)
		return false;
	bpf_sk_release(sk);
	return true;
}

// to_listener gives a packet to its connection, or else to the proxy's listener. It never lets the stack choose, which
// could be a listener of the application.
INLINE int to_listener(struct __sk_buff *skb, const struct packet *p, __u16 port)
{
	struct bpf_sock *sk = find_socket(skb, p, &p->addr[DESTINATION], port_of(p, DESTINATION));
	long err = 0;
	if (sk && p->opens && sk->state == BPF_TCP_TIME_WAIT) {
		// TIME_WAIT would pass the SYN on to a listener of its own choice, and no helper ends it.
		skb->priority = REOPENING | port;
	} else if (sk && sk->state != BPF_TCP_LISTEN) {
		if (p->opens)
			err = bpf_sk_assign(skb, sk, 0);
		bpf_sk_release(sk);
		return err ? DROP : NEXT;
	}
	if (sk)
		bpf_sk_release(sk);
	sk = find_socket(skb, p, &p->addr[DESTINATION], port);
	if (!sk)
		return p->opens && skb->ifindex != LOOPBACK_INDEX && skb->pkt_type == PACKET_HOST ? refuse(skb, p, 0) : DROP;
	err = sk->state != BPF_TCP_LISTEN || bpf_sk_assign(skb, sk, 0);
	bpf_sk_release(sk);
	return err ? DROP : NEXT;
}

INLINE int turn_around(struct __sk_buff *skb)
{
	// lo accepts only its own address, which is zero.
	struct ethhdr eth = {.h_proto = skb->protocol};
	if (!settings.link_header && bpf_skb_change_head(skb, sizeof(eth), 0))
		return DROP;
	if (bpf_skb_store_bytes(skb, 0, &eth, sizeof(eth), 0))
		return DROP;
	deliver_locally(skb);
	return bpf_redirect(LOOPBACK_INDEX, BPF_F_INGRESS);
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	if (is_from_alias(skb))
		return undo_alias(skb);
	if (has_mark(skb->mark, PROXY_MARK) || skb->ingress_ifindex || skb->tc_index == EXCLUDED_ABOVE)
		return NEXT;
	// The pod's own rules may have changed the packet's mark.
	struct bpf_sock *own = skb->sk;
	if (own)
		own = bpf_sk_fullsock(own);
	if (own && has_mark(own->mark, PROXY_MARK))
		return NEXT;
	if (settings.excluded_interface)
		skb->tc_index = EXCLUDED_ABOVE;
	struct packet p = {};
	enum parsed result = parse(skb, &p, settings.link_header, settings.ipv6);
	if (result != PARSED)
		return result == IGNORED || settings.excluded_interface ? NEXT : DROP;
	if (p.protocol == IPPROTO_UDP)
		return is_dns(&p) && !excluded(&p, DESTINATION) ? turn_around(skb) : NEXT;

	if (p.opens) {
		if (excluded(&p, DESTINATION)) {
			if (own)
				bpf_sk_storage_delete(&captured, own);
			return NEXT;
		}
		if (!is_dns(&p) && !has_listener(skb, &p, OUTBOUND_PORT))
			return refuse(skb, &p, BPF_F_INGRESS);
		if (own)
			bpf_sk_storage_get(&captured, own, NULL, BPF_SK_STORAGE_GET_F_CREATE);
		return turn_around(skb);
	}
	if (own && bpf_sk_storage_get(&captured, own, NULL, 0))
		return turn_around(skb);

	// The proxy has the other end if it dialled in a client's name, or if this is a captured connection's tail.
	if (has_connection(skb, &p, &p.addr[DESTINATION], port_of(&p, DESTINATION)) || (is_dns(&p) && has_dns_connection(skb, &p)))
		return turn_around(skb);
	return NEXT;
}

INLINE struct query query_of(struct __sk_buff *skb, const struct packet *p, enum side client)
{
	struct query q = {.client = p->addr[client], .port = p->port[client], .protocol = p->protocol};
	// One UDP socket may ask several servers at once, and pods share the map.
	if (p->protocol == IPPROTO_UDP)
		bpf_skb_load_bytes(skb, p->transport + 8, &q.id, sizeof(q.id));
	return q;
}

INLINE int to_dns_listener(struct __sk_buff *skb, struct packet *p)
{
	struct query q = query_of(skb, p, SOURCE);
	struct address server = p->addr[DESTINATION];
	if (bpf_map_update_elem(&name_servers, &q, &server, BPF_ANY) || set_address(skb, p, DESTINATION, localhost(p)) ||
	    set_port(skb, p, DESTINATION, DNS_PORT))
		return DROP;
	return NEXT;
}

INLINE int from_dns_listener(struct __sk_buff *skb, struct packet *p)
{
	struct query q = query_of(skb, p, DESTINATION);
	struct address *server = bpf_map_lookup_elem(&name_servers, &q);
	if (server && (set_address(skb, p, SOURCE, *server) || set_port(skb, p, SOURCE, NAME_SERVER_PORT)))
		return DROP;
	return NEXT;
}

SEC("tc")
int on_loopback(struct __sk_buff *skb)
{
	struct packet p = {};
	if (parse(skb, &p, ETH_HLEN, settings.ipv6) != PARSED)
		return NEXT;
	if (settings.dns && port_of(&p, SOURCE) == DNS_PORT && is_localhost(&p, SOURCE))
		return from_dns_listener(skb, &p);
	if (has_mark(skb->mark, PROXY_MARK))
		return NEXT;

	bool tcp = p.protocol == IPPROTO_TCP, turned = has_mark(skb->mark, RETURN_MARK);
	if (is_dns(&p) && !is_localhost(&p, DESTINATION) &&
	    (!tcp ? turned : p.opens ? !excluded(&p, DESTINATION) : has_dns_connection(skb, &p)))
		return to_dns_listener(skb, &p);
	if (settings.dns && port_of(&p, DESTINATION) == DNS_PORT && is_localhost(&p, DESTINATION) && (!tcp || p.opens)) {
		// A query made straight to the listener must not inherit an earlier query's server.
		struct query q = query_of(skb, &p, SOURCE);
		bpf_map_delete_elem(&name_servers, &q);
	}
	return tcp && turned ? to_listener(skb, &p, OUTBOUND_PORT) : NEXT;
}

SEC("tc")
int to_pod(struct __sk_buff *skb)
{
	// The stack drops this, or else it goes to a macvlan or a VLAN, which has programs of its own.
	if (skb->pkt_type == PACKET_OTHERHOST || (skb->vlan_present && (skb->vlan_tci & VLAN_ID)))
		return NEXT;
	struct packet p = {};
	enum parsed result = parse(skb, &p, settings.link_header, settings.ipv6);
	if (result != PARSED)
		return result == IGNORED ? NEXT : DROP;
	if (p.protocol != IPPROTO_TCP || (settings.virtual_interface ? excluded(&p, DESTINATION) : excluded(&p, SOURCE)))
		return NEXT;
	if (!settings.virtual_interface && alias_if_taken(skb, &p))
		return DROP;

	if (!p.opens) {
		struct bpf_sock *sk = find_socket(skb, &p, &p.addr[DESTINATION], port_of(&p, DESTINATION));
		if (!sk)
			return NEXT;
		struct bpf_sock *full = bpf_sk_fullsock(sk);
		bool listens = sk->state == BPF_TCP_LISTEN, applications = full && !has_mark(full->mark, PROXY_MARK);
		bpf_sk_release(sk);
		// The proxy's connection may be for an address that is not the pod's.
		if (!applications)
			deliver_locally(skb);
		// An ACK for a listener may carry a SYN cookie, which is the proxy's to check.
		if (!listens || settings.leaving)
			return NEXT;
	}
	deliver_locally(skb);
	return to_listener(skb, &p, settings.virtual_interface ? OUTBOUND_PORT : INBOUND_PORT);
}

// The programs call no helper that is reserved for the GPL.
char program_license[] SEC("license") = "Apache-2.0";
